"""What the user reads. Text is never parsed as markup, and paths are never wrapped."""

import functools
import logging
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

_log = logging.getLogger("twinstep")
_log.addHandler(logging.NullHandler())
_log.setLevel(logging.INFO)
_log.propagate = False  # a library's handler on the root logger would say everything twice


def console(stderr: bool = False) -> Console:
    """On a terminal everything shares one console, which keeps messages above the progress bar."""
    on_terminal = sys.stdout.isatty() and (not stderr or sys.stderr.isatty())
    return _shared_console() if on_terminal else _plain_console(stderr)


def _plain_console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


_shared_console = functools.cache(_plain_console)


def say(message: str, style: str | None = None) -> None:
    _log.info(message)
    console().print(message, style=style)


def warn(message: str) -> None:
    _log.warning(message)
    console(stderr=True).print(f"Warning: {message}", style="bold yellow")


def complain(message: str) -> None:
    console(stderr=True).print(f"Error: {message}", style="red")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    grid = Table(*header, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        grid.add_row(*map(cell, row))
    wide = _plain_console()
    wide.width = 10_000
    with wide.capture() as captured:
        wide.print(grid)
    sys.stdout.write("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()))
    sys.stdout.flush()


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() and abs(value) < 1e12 else f"{value:.5g}"
    return "" if value is None else str(value)


def pasteable(path: Path | str) -> str:
    """A path as it can be pasted into a shell, alone or after `key=`."""
    path = Path(path).absolute()
    if path.is_relative_to(Path.cwd()) and len(path.relative_to(Path.cwd()).parts) > 1:
        path = path.relative_to(Path.cwd())
    return shlex.quote(str(path))


def duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"
