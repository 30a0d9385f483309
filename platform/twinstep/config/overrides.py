"""Parses command-line overrides, and is forgiving where Hydra's grammar would surprise a user."""

import functools
import os
import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from twinstep.config.hydra_internals import parse_as_text
from twinstep.config.mappings import escaped
from twinstep.errors import UsageError

_PIECES = re.compile(r"""\s*(?:'(?:\\.|[^'])*'|"(?:\\.|[^"])*")|(?:\$\{[^}]*\}|\\.|[^][{}(),])+""")


def literal(key: str, text: str) -> str:
    """Returns the override that sets `key` to exactly `text`."""
    return f"{key}={QuotedString(escaped(text), Quote.single).with_quotes()}"


@functools.lru_cache(maxsize=4096)
def parse(line: str) -> Override:
    """Parses an override. The result is shared, and so must not be changed."""
    return OverridesParser.create().parse_overrides([line])[0]


@functools.lru_cache(maxsize=4096)
def as_written(line: str) -> Override:
    """Parses an override as `parse` does, but leaves its numbers and booleans as text."""
    parse(line)
    return parse_as_text(line)


def destination(override: Override) -> str:
    """Returns the dotted key that an override sets, or at which it places a group's option."""
    return override.package or override.key_or_group.replace("/", ".")


def _with_quoted_words(value: str) -> str:
    """Quotes those items of a list, mapping or choice that have letters outside ASCII."""

    def quoted(match: re.Match[str]) -> str:
        piece, before = match[0].strip(), value[: match.start()]
        if piece.isascii() or piece[0] in "'\"":
            return match[0]
        in_mapping = before.count("{") - before.count("}") > before.count("[") - before.count("]")
        name, colon, text = piece.partition(":") if in_mapping else ("", "", piece)
        return name + colon + QuotedString(text.strip(), Quote.single).with_quotes()

    return _PIECES.sub(quoted, value)


def _is_valid(line: str) -> bool:
    try:
        parse(line)
    except HydraException:
        return False
    return True


def normalised(line: str) -> str:
    """Quotes a value that is a path or prose, so that `,`, `=`, `(` or `é` in it are just text."""
    key, equals, value = line.partition("=")
    if re.search(r"[\0\ud800-\udfff]", line):
        raise UsageError(f"{line!a} has bytes that are not text in UTF-8.")
    if key == "experiment":
        key, line = "+experiment", f"+{line}"
    if "/" in value and os.path.lexists(value):
        return literal(key, value)
    try:
        parse(line)
    except HydraException as error:
        structured = re.match(r"[\[{]|(range|choice|interval|tag|glob|sort|shuffle)\(", value)
        if equals and not structured and re.fullmatch(r"[+\w./@-]+", key):
            return literal(key, value)
        if structured and _is_valid(quoted := f"{key}={_with_quoted_words(value)}"):
            return quoted
        reason = str(error).splitlines()[0]
        hint = (
            " In a list, text with = needs quotes: ['a=1']." if structured and "=" in value else ""
        )
        raise UsageError(
            f"{line} is not an override of the form key=value: {reason}.{hint}"
        ) from None
    except (RecursionError, ValueError):
        raise UsageError(f"The value of {key} is too long or too deeply nested.") from None
    return line
