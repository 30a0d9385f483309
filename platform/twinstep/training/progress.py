"""Progress as one bar on a terminal, and as plain lines anywhere else."""

import math
import time
from collections import deque

from rich.progress import BarColumn, Progress, TextColumn

from twinstep import terminal

_SECONDS_BETWEEN_LINES = 10.0


class ProgressDisplay:
    def __init__(self, start: int, steps: int, batch_size: int) -> None:
        self._steps, self._batch_size = steps, batch_size
        self._recent: deque[tuple[float, int]] = deque(maxlen=50)
        self._shown_at = -math.inf
        self._bar: Progress | None = None
        if (console := terminal.console()).is_terminal:
            self._bar = Progress(
                TextColumn("{task.description}", markup=False),
                BarColumn(bar_width=None),
                TextColumn("{task.fields[status]}", markup=False),
                console=console,
                refresh_per_second=4,
            )
            self._task = self._bar.add_task("starting", total=steps, completed=start, status="")
            self._bar.start()

    def show(self, step: int, phase: str, loss: float) -> None:
        now = time.monotonic()
        interval = 0.2 if self._bar else _SECONDS_BETWEEN_LINES
        if not self._recent or now - self._recent[-1][0] > 0.2:
            self._recent.append((now, step))
        if now - self._shown_at < interval and step < self._steps:
            return
        self._shown_at = now
        status = f"{step}/{self._steps}  loss {loss:.4g}"
        then, earlier_step = self._recent[0]
        if step > earlier_step:
            rate = (step - earlier_step) / (now - then)
            left = terminal.duration((self._steps - step) / rate)
            status += f"  {rate * self._batch_size:,.0f} examples/s  {left} left"
        if self._bar:
            self._bar.update(self._task, completed=step, description=phase, status=status)
        else:
            terminal.say(f"{phase}  {status}")

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
