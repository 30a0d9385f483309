"""Shows progress as one bar on a terminal, and as a line every ten seconds anywhere else."""

import math
import time
from typing import ClassVar, Self

from rich.progress import BarColumn, Progress, TextColumn

from twinstep import terminal
from twinstep.host.parts import PartDone

_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_FRAMES = 10.0, 0.2


class ProgressBar:
    _on_screen: ClassVar[list["ProgressBar"]] = []

    def __init__(self, transient: bool = False) -> None:
        """Starts the bar. A `transient` one vanishes when closed, and logs no short task."""
        console = terminal.console()
        self._drawn = console.is_terminal
        self._shown_at = time.monotonic() if transient else -math.inf
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=None),
            TextColumn("{task.fields[status]}", markup=False),
            console=console,
            refresh_per_second=4,
            transient=transient,
        )
        self._row = self._bar.add_task("", total=None, status="")
        if self._drawn:
            self._bar.start()
            self._on_screen.append(self)

    @classmethod
    def stop_drawing(cls) -> None:
        """Makes the bars that are on the terminal go on as lines, which paint over nothing."""
        for bar in cls._on_screen[::-1]:
            bar.close()

    def due(self) -> bool:
        """Says whether enough time has passed to show the progress again."""
        interval = _SECONDS_BETWEEN_FRAMES if self._drawn else _SECONDS_BETWEEN_LINES
        return time.monotonic() - self._shown_at >= interval

    def show(self, label: str, status: str, done: int, total: int | None) -> None:
        self._shown_at = time.monotonic()
        if self._drawn:
            self._bar.update(
                self._row, description=label, status=status, completed=done, total=total
            )
        else:
            terminal.say(f"{label}  {status}")

    def close(self) -> None:
        if self._drawn:
            self._drawn = False
            self._on_screen.remove(self)
            self._bar.stop()


class Meter:
    """Shows the progress of preparing data, while it is entered.

    It prints `task` and then counts `things`, a plural such as "files". Set the attributes `done`
    and `total` to show a percentage as well.
    """

    def __init__(self, task: str, things: str) -> None:
        self._task, self._things = task, things
        self.count = self.done = self.total = 0
        self._bar: ProgressBar | None = None

    def __enter__(self) -> Self:
        terminal.say(self._task)
        self._bar, self._started = ProgressBar(transient=True), time.monotonic()
        return self

    def __exit__(self, error: object, *details: object) -> None:
        if self._bar:
            self._bar.close()
        if error in (None, PartDone):
            took = terminal.duration(time.monotonic() - self._started)
            terminal.say(f"  {self.count:,} {self._things} in {took}")

    def advance(self, count: int = 1) -> None:
        """Adds one to `done`, and `count` to the number of things."""
        self.done += 1
        self.tick(count)

    def tick(self, count: int = 1) -> None:
        """Adds `count` to the number of things, and shows the progress if that is due."""
        self.count += count
        if self._bar and self._bar.due():
            share = f", {self.done / self.total:.0%}" if self.total else ""
            status = f"{self.count:,} {self._things}{share}"
            self._bar.show("", status, self.done, self.total or None)
