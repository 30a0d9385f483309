"""Parses command-line overrides, and is forgiving where Hydra's grammar would surprise a user."""

import os
import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from twinstep.errors import UsageError


def escaped(text: str) -> str:
    """Escapes text so that OmegaConf finds no interpolation in it."""
    return re.sub(r"(\\*)\$\{", lambda match: 2 * match[1] + r"\${", text)


def literal(key: str, text: str) -> str:
    """Returns the override that sets `key` to exactly `text`."""
    return f"{key}={QuotedString(escaped(text), Quote.single).with_quotes()}"


def parse(line: str) -> Override:
    return OverridesParser.create().parse_overrides([line])[0]


def normalised(line: str) -> str:
    """Quotes a value that is a path or prose, so that `,`, `=`, `(` or `é` in it are just text."""
    key, equals, value = line.partition("=")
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
        reason = str(error).splitlines()[0]
        hint = (
            " In a list, text with = needs quotes: ['a=1']." if structured and "=" in value else ""
        )
        raise UsageError(
            f"{line} is not an override of the form key=value: {reason}.{hint}"
        ) from None
    return line
