"""Follows runs as they train, for `runs --watch`."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rich.live import Live
from rich.text import Text

from twinstep import terminal
from twinstep.results.liveness import Watch
from twinstep.results.records import Record, survey
from twinstep.runs.folder import SWEEPS
from twinstep.runs.lock import seems_held

_POLL_SECONDS, _SLURM_POLL_SECONDS = 1.0, 15.0
_SECONDS_BETWEEN_PRINTS = 30.0

Frame = Callable[[Sequence[Record]], list[str]]
"""Returns the lines that show some runs."""


def follow(roots: Sequence[Path], frame: Frame, quiet: bool = False) -> list[Record]:
    """Shows the runs until there are some and none has work under way, and returns them."""
    with _screen(frame, quiet) as draw:
        while True:
            started = time.monotonic()
            records = survey(root for root in roots if root.exists())
            absent = [root for root in roots if not root.exists()]
            if records and not absent and not _under_way(records, roots):
                return records
            draw(_heading(records, absent if records else roots), records)
            # A waiting job holds no lock, so each look at one asks SLURM's controller.
            asks = any(record.status == "queued" and record.job for record in records)
            pause = _SLURM_POLL_SECONDS if asks else _POLL_SECONDS
            time.sleep(max(pause, 4 * (time.monotonic() - started)))


def _under_way(records: Sequence[Record], roots: Sequence[Path]) -> bool:
    """Says whether a run is active, or its sweep is: a search has none between two trials."""
    watch, named = Watch(), {root.resolve() for root in roots}
    sweeps = (each for root in roots for each in (root, *root.glob(f"{SWEEPS}/*")))
    return any(map(seems_held, sweeps)) or any(
        record.active
        or seems_held(record.run.path)
        or (record.run.path.resolve() not in named and watch.awaited(record.run, record.settings))
        for record in records
    )


def _heading(records: Sequence[Record], awaited: Sequence[Path]) -> str:
    counts = Counter(record.status for record in records)
    statuses = ", ".join(f"{n} {status}" for status, n in sorted(counts.items()))
    parts = [f"{statuses}."] if records else []
    if awaited:
        parts.append(f"Waiting for runs in {', '.join(map(terminal.pasteable, awaited))}.")
    return " ".join([*parts, "Ctrl-C leaves the runs going."])


@contextlib.contextmanager
def _screen(frame: Frame, quiet: bool) -> Iterator[Callable[[str, Sequence[Record]], None]]:
    console = terminal.console(stderr=quiet)
    if quiet or not console.is_interactive:
        yield _Printer(frame, quiet).draw
        return

    def redraw(heading: str, records: Sequence[Record]) -> None:
        lines, room = frame(records), console.height - 2
        if len(lines) > room and (running := [r for r in records if r.status == "running"]):
            lines = ["There is room only for the running ones.", *frame(running)]
        text = Text("\n".join([heading, *lines]), no_wrap=True, overflow="ellipsis")
        live.update(text, refresh=True)

    with Live(console=console, auto_refresh=False, transient=True) as live:
        yield redraw


class _Printer:
    """Writes to a log or a pipe: at once if a status changes, and seldom for progress alone."""

    def __init__(self, frame: Frame, quiet: bool) -> None:
        self._frame, self._quiet = frame, quiet
        self._heading, self._lines, self._printed_at = "", list[str](), -math.inf

    def draw(self, heading: str, records: Sequence[Record]) -> None:
        lines = self._frame(records)
        due = time.monotonic() - self._printed_at > _SECONDS_BETWEEN_PRINTS
        if heading != self._heading or (due and lines != self._lines):
            shown = [f"{time.strftime('%H:%M:%S')}  {heading}", *([] if self._quiet else lines)]
            terminal.console(stderr=self._quiet).print("\n".join(shown))
            self._heading, self._lines, self._printed_at = heading, lines, time.monotonic()
