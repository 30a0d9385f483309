"""Finds the line of the user's code that is to blame, and words what cannot be traced."""

import functools
import linecache
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

from twinstep import terminal
from twinstep.errors import UsageError

_LIBRARIES = (
    *("torch", "jax", "flax", "numpy", "einops", "lightning", "pytorch_lightning"),
    *("twinstep", "twinstep_bridge", "twinstep_jax", "twinstep_lightning"),
)


@dataclass(frozen=True)
class Line:
    file: str
    number: int

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.number).strip()
        return f"{terminal.pasteable(Path(self.file))}:{self.number}: {code}".removesuffix(": ")


class Untraceable(UsageError):
    """Says what a model does that the JAX backend cannot follow."""


def untraceable(what: str, way_out: str, line: Line | None = None) -> Untraceable:
    """Words an error. By default the line is the one that is running."""
    line = line or current_line()
    where = f"\n  {line}\n" if line else " "
    return Untraceable(
        f"The model {what}, which backend=jax cannot trace.{where}{way_out} Or use "
        "backend=lightning. See docs/bridge.md."
    )


def is_library(module: str) -> bool:
    package = module.partition(".")[0]
    return package in _LIBRARIES or (package in sys.stdlib_module_names and _is_standard(package))


@functools.cache
def _is_standard(package: str) -> bool:
    """Tells the standard library from a user's file that has the name of one of its modules."""
    file = getattr(sys.modules.get(package), "__file__", None)
    return not file or file.startswith(sysconfig.get_path("stdlib"))


def current_line() -> Line | None:
    """Returns the innermost line of the model that is not a library's, or else that of a layer."""
    frame: FrameType | None = sys._getframe()  # noqa: SLF001
    layer = None
    while frame and frame.f_code.co_name != "both_passes":
        if _is_users(frame):
            return _line_of(frame)
        if not layer and frame.f_globals.get("__name__", "").startswith("torch.nn.modules"):
            layer = _line_of(frame)
        frame = frame.f_back
    return layer


def line_that_changes(value: Callable[[], Any], call: Callable[[], object]) -> Line | None:
    """Follows a call line by line, and returns the first after which `value()` is another."""
    before, last, found = value(), None, None

    def follow(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal last, found
        if found or not _is_users(frame):
            return None
        if value() != before:
            found = last
        caller = frame.f_back if event == "return" else None
        last = _line_of(caller if caller and _is_users(caller) else frame)
        return follow

    debugger = sys.gettrace()
    sys.settrace(follow)
    try:
        call()
    finally:
        sys.settrace(debugger)
    return found


@functools.cache
def called_from(line: Line | None) -> Callable[..., Any]:
    """Returns a function that calls another as if from a line, which JAX's tracebacks then show."""
    call = lambda function, *arguments: function(*arguments)  # noqa: E731
    if line:
        call.__code__ = call.__code__.replace(co_filename=line.file, co_firstlineno=line.number)
    return call


def _is_users(frame: FrameType) -> bool:
    is_generated = frame.f_code.co_filename == "<string>"  # A dataclass's methods are.
    return not is_generated and not is_library(frame.f_globals.get("__name__", ""))


def _line_of(frame: FrameType) -> Line:
    return Line(frame.f_code.co_filename, frame.f_lineno)
