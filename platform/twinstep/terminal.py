"""Prints what the user reads. Text is never parsed as markup, and paths are never wrapped."""

import contextlib
import functools
import logging
import os
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from itertools import zip_longest
from pathlib import Path

from rich.cells import cell_len
from rich.console import Console

__all__ = ["pasteable", "say", "warn"]

_log = logging.getLogger("twinstep")
_log.addHandler(logging.NullHandler())
_log.setLevel(logging.INFO)
_log.propagate = False  # a library's handler on the root logger would say everything twice
_stdout_is_taken = ContextVar("stdout_is_taken", default=False)


def console(stderr: bool = False) -> Console:
    """Returns a rich console for the standard output, or with `stderr` for the standard error.

    On a terminal everything shares one console, which keeps messages above the progress bar.
    """
    if _stdout_is_taken.get():
        return _new_console(stderr=True)
    on_terminal = sys.stdout.isatty() and (not stderr or sys.stderr.isatty())
    return _shared_console() if on_terminal else _new_console(stderr)


@contextlib.contextmanager
def only_on_stderr() -> Iterator[None]:
    """Moves all messages to the standard error, for a command whose result goes to a pipe."""
    token = _stdout_is_taken.set(True)
    try:
        yield
    finally:
        _stdout_is_taken.reset(token)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Goes on in silence, where rich would exit and so end a run or a sweep under `| head`."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def _new_console(stderr: bool = False) -> Console:
    return _Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


_shared_console = functools.cache(_new_console)


def say(message: str, style: str | None = None) -> None:
    """Prints a message and logs it. `style` is a rich style, such as `"bold"`."""
    _log.info(message)
    console().print(message, style=style)


def warn(message: str) -> None:
    """Prints a message to the standard error after "Warning:", and logs it."""
    _log.warning(message)
    console(stderr=True).print(f"Warning: {message}", style="bold yellow")


def complain(message: str) -> None:
    """Prints a message to the standard error after "Error:". It does not exit."""
    console(stderr=True).print(f"Error: {message}", style="red")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints rows under a header in aligned columns, with each value formatted by `cell`."""
    sys.stdout.write("".join(f"{line}\n" for line in table_lines(header, rows)))
    sys.stdout.flush()


def table_lines(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    # The columns are padded here, because rich would take seconds over a thousand rows.
    grid = [[printable(cell(value)) for value in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip_longest(*grid, fillvalue="")]
    lines = [
        "   ".join(text + " " * (n - cell_len(text)) for text, n in zip(row, widths, strict=False))
        for row in grid
    ]
    rule = "─" if _new_console().encoding.startswith("utf") else "-"
    lines.insert(1, rule * cell_len(lines[0]))
    return [line.rstrip() for line in lines]


def printable(text: str) -> str:
    """Returns text with its line breaks and terminal control codes spelled out as escapes."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    )


def cell(value: object) -> str:
    """Formats a value for a table.

    A fractional float gets five significant digits, and None is left blank.
    """
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() and abs(value) < 1e12 else f"{value:.5g}"
    return "" if value is None else str(value)


def pasteable(path: Path | str) -> str:
    """Returns a path as it can be pasted into a shell, alone or after `key=`."""
    path = Path(path).absolute()
    if path.is_relative_to(Path.cwd()) and len(path.relative_to(Path.cwd()).parts) > 1:
        path = path.relative_to(Path.cwd())
    return shlex.quote(str(path))


def duration(seconds: float) -> str:
    """Formats a number of seconds as `M:SS`, or from an hour on as `H:MM:SS`."""
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"
