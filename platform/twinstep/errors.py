"""Defines the two kinds of failure that get a message instead of a traceback."""

import difflib
import importlib
import shlex
from collections.abc import Iterable
from types import ModuleType

__all__ = ["RunError", "UsageError", "import_extra", "listing", "suggest"]


class UsageError(Exception):
    """Reports a bad config or input. The command prints the message and exits with status 2."""


class RunError(Exception):
    """Reports a failure with a known cause. The command prints it and exits with status 1."""


class Unsupported(UsageError, AttributeError):
    """Refuses a part of Lightning by name. To `hasattr`, the part is merely absent."""

    def __init__(self, what: str, instead: str = "") -> None:
        advice = f" {instead}" if instead else ""
        super().__init__(f"{what} is not supported.{advice} See docs/lightning.md.")

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return UsageError, self.args


def suggest(word: str, options: Iterable[str], prefix: str = "") -> str:
    """Returns a sentence that offers the option nearest to `word`, or else lists the options.

    `prefix` is put before the nearest option, as in "Did you mean model.depth?"
    """
    options = list(options)
    if close := difflib.get_close_matches(word, options, n=1):
        return f"Did you mean {prefix}{close[0]}?"
    if not options:
        return "There is nothing to choose from."
    return f"Choose from: {listing(options, 24)}."


def listing(items: Iterable[object], most: int = 8) -> str:
    """Joins the first `most` items with commas, and says how many more there are."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports an optional module, or raises a `UsageError` that says how to install `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{error.name} is not installed. It comes with the extra {extra}, so run: "
            f"{install_command(extra)}"
        ) from None


def install_command(extra: str, *required: str) -> str:
    """Returns the pip command for an extra's packages, and for the `required` ones that are named.

    It names the packages themselves, because Twinstep is not on PyPI, and whoever installed it from
    a wheel or from git has no checkout.
    """
    from importlib import metadata  # These two are slow to import, and only an error needs them.

    from packaging.requirements import Requirement

    try:
        declared = metadata.requires("twinstep") or []
    except metadata.PackageNotFoundError:
        declared = []
    wanted = []
    for each in map(Requirement, declared):
        marker, each.marker = each.marker, None
        added = marker and marker.evaluate({"extra": extra}) and not marker.evaluate({"extra": ""})
        if added or each.name in required:
            wanted.append(str(each))
    if len(wanted) <= len(required):  # A checkout may be newer than its installation, or have none.
        return f"pip install '.[{extra}]' in Twinstep's checkout"
    return f"pip install {shlex.join(wanted)}"
