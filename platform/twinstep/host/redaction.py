"""Replaces secrets by placeholders in what is written, and puts them back for a run's ranks.

A command declares the environment variables that its own config reads as secrets. The declaration
is itself in the environment, so that ranks and trials inherit it and no file can add to it.
"""

import functools
import hashlib
import json
import logging
import os
import re
from collections.abc import Mapping
from typing import Any

from twinstep.errors import UsageError

PLACEHOLDER = re.compile(r"<secret:([^\s#<>]+)#[0-9a-f]{8}>")
"""Matches what stands for a secret. Its group is the variable's name."""
_DECLARED = "TWINSTEP_SECRET_VARIABLES"
_SHORTEST_ANYWHERE = 8


def declare(variable: str, key: str) -> None:
    """Records that the setting `key` reads a secret from an environment variable."""
    declared = _declared()
    declared[variable] = sorted({*declared.get(variable, ()), key})
    os.environ[_DECLARED] = json.dumps(declared)


def hidden(value: Any) -> Any:
    """Returns text, or nested dictionaries and lists, with a placeholder for each secret.

    A short secret may also be an ordinary word, so it is replaced only in its own settings.
    """
    known = {os.environ[n]: (n, keys) for n, keys in _declared().items() if os.environ.get(n)}

    def hide(text: str, path: str) -> str:
        due = [
            secret
            for secret, (_, keys) in known.items()
            if len(secret) >= _SHORTEST_ANYWHERE or any(f".{key}." in f"{path}." for key in keys)
        ]
        longest_first = map(re.escape, sorted(due, key=len, reverse=True))
        return re.sub(
            "|".join([PLACEHOLDER.pattern, *longest_first]),
            lambda match: match[0] if match[1] else _placeholder(known[match[0]][0], match[0]),
            text,
        )

    return _with_text(value, hide) if known else value


def revealed(value: Any) -> Any:
    """Undoes `hidden`, for the secrets that this command or the one that started it declared."""

    def secret(match: re.Match[str]) -> str:
        text = os.environ.get(match[1], "") if match[1] in _declared() else ""
        if _placeholder(match[1], text) != match[0]:
            raise UsageError(
                f"The run needs the secret in {match[1]}, which this process did not inherit "
                "unchanged from the command. Let the job inherit the command's environment."
            )
        return text

    return _with_text(value, lambda text, _: PLACEHOLDER.sub(secret, text))


def _declared() -> dict[str, list[str]]:
    return dict(json.loads(os.environ.get(_DECLARED, "{}")))


@functools.cache
def _placeholder(variable: str, secret: str) -> str:
    """Names the variable, with a slow, short digest by which a changed value is noticed."""
    digest = hashlib.pbkdf2_hmac("sha256", os.fsencode(secret), variable.encode(), 100_000, 4)
    return f"<secret:{variable}#{digest.hex()}>"


def _with_text(value: Any, change: Any, path: str = "") -> Any:
    if isinstance(value, Mapping):
        return {key: _with_text(each, change, f"{path}.{key}") for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_with_text(each, change, path) for each in value]
    return change(value, path) if isinstance(value, str) else value


def _hide_in_log(record: logging.LogRecord) -> bool:
    record.msg, record.args = hidden(record.getMessage()), ()
    return True


# A failure's traceback goes to the run's logs, and may quote a URL with a token in it.
logging.getLogger("twinstep").addFilter(_hide_in_log)
