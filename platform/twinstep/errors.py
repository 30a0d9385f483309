"""The two kinds of failure that get a message instead of a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class UsageError(Exception):
    """Bad config or input. The command exits with status 2."""


class RunError(Exception):
    """A failure while running whose cause is known. The command exits with status 1."""


def suggest(word: str, options: Iterable[str], prefix: str = "") -> str:
    """A sentence with the option nearest to `word`, or else with the first few."""
    options = list(options)
    if close := difflib.get_close_matches(word, options, n=1):
        return f"Did you mean {prefix}{close[0]}?"
    if not options:
        return "There is nothing to choose from."
    return f"Choose from: {listing(options, 24)}."


def listing(items: Iterable[object], most: int = 8) -> str:
    names = [str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{error.name} is not installed. In Twinstep's checkout, run: pip install '.[{extra}]'"
        ) from None
