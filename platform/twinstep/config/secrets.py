"""Decides which of the environment variables that a config reads are secrets."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from twinstep.config.serialization import flatten
from twinstep.errors import UsageError
from twinstep.host import redaction

_READ = re.compile(r"""\$\{\s*oc\.env\s*:\s*\\?['"]?([\w.-]+)""")
_REFERENCE = re.compile(r"\$\{\s*([\w.]+)\s*\}")
_WORDS = r"token|secrets?|password|passwd|passphrase|credentials?|(api|access|private)_?key"
_SECRET_SETTING = re.compile(rf"({_WORDS})$", re.IGNORECASE)
_SECRET_VARIABLE = re.compile(rf"({_WORDS}|(^|_)(key|pass|pat|auth))(?![a-z])", re.IGNORECASE)
_URL_WITH_PASSWORD = re.compile(r"://[^/\s]*:[^/\s]+@")


def declare_secrets(unresolved: Mapping[str, Any]) -> None:
    """Declares each secret that a config reads with `${oc.env:…}`, so that no file gets it."""
    texts = {key: str(value) for key, value in flatten(unresolved).items()}
    for key in (each for each, text in texts.items() if "${" in text):
        for variable in _variables(key, texts, set()):
            if _is_secret(variable, key):
                redaction.declare(variable, key)


def _variables(key: str, texts: Mapping[str, str], seen: set[str]) -> Iterator[str]:
    """Yields the variables that a setting reads, itself or through those that it refers to."""
    seen.add(key)
    yield from _READ.findall(text := texts.get(key, ""))
    for other in set(_REFERENCE.findall(text)) - seen:
        yield from _variables(other, texts, seen)


def _is_secret(variable: str, key: str) -> bool:
    text = os.environ.get(variable, "")
    if not text or (text.startswith("/") and os.access(text, os.F_OK)):
        return False
    named = _SECRET_VARIABLE.search(variable) or _SECRET_SETTING.search(key)
    return bool(named or _URL_WITH_PASSWORD.search(text))


def refuse_placeholders(values: Mapping[str, Any]) -> None:
    """Refuses a stored config's placeholders, since only the user may say where a secret goes."""
    for key, value in flatten(values).items():
        if redaction.PLACEHOLDER.search(str(value)):
            again = redaction.PLACEHOLDER.sub(r"${oc.env:\1}", str(value))
            raise UsageError(
                f"{key} holds a secret, which is not stored. To read it from your environment, "
                f"add {shlex.quote(f'{key}={again}')}"
            )
