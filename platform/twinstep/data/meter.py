"""The progress of preparing data, as one bar on a terminal and as plain lines anywhere else."""

import time
from typing import Self

from rich.progress import BarColumn, Progress, TextColumn

from twinstep import terminal

_SECONDS_BETWEEN_LINES = 10.0


class Meter:
    """Counts things, such as files, while `done` of `total` larger pieces give the share."""

    def __init__(self, task: str, things: str) -> None:
        self._task, self._things = task, things
        self.count = self.done = self.total = 0
        console = terminal.console()
        columns = BarColumn(), TextColumn("{task.description}", markup=False)
        self._bar = Progress(*columns, console=console, transient=True)
        self._drawn = console.is_terminal
        self._interval = 0.1 if self._drawn else _SECONDS_BETWEEN_LINES
        self._row = self._bar.add_task("", total=None)
        self._started = self._shown = time.monotonic()

    def __enter__(self) -> Self:
        terminal.say(self._task)
        if self._drawn:
            self._bar.start()
        return self

    def __exit__(self, error: object, *details: object) -> None:
        if self._drawn:
            self._bar.stop()
        if not error:
            took = terminal.duration(time.monotonic() - self._started)
            terminal.say(f"  {self.count:,} {self._things} in {took}")

    def tick(self, count: int = 1) -> None:
        self.count += count
        if (now := time.monotonic()) - self._shown < self._interval:
            return
        self._shown = now
        share = f", {self.done / self.total:.0%}" if self.total else ""
        status = f"{self.count:,} {self._things}{share}"
        if self._drawn:
            total = self.total or None
            self._bar.update(self._row, description=status, completed=self.done, total=total)
        else:
            terminal.say(f"  {status}")
