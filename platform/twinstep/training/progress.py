"""Shows the step, the loss, the rate and the time that is left."""

import time
from collections import deque

from twinstep import terminal
from twinstep.host.progress import ProgressBar


class TrainingProgress(ProgressBar):
    def __init__(self, batch_size: int) -> None:
        super().__init__()
        self._batch_size = batch_size
        self._recent: deque[tuple[float, int]] = deque(maxlen=50)

    def advance(self, step: int, steps: int, phase: str, loss: float) -> None:
        now = time.monotonic()
        if not self._recent or now - self._recent[-1][0] > 0.2:
            self._recent.append((now, step))
        if step < steps and not self.due():
            return
        status = f"{step}/{steps}  loss {loss:.4g}"
        then, earlier_step = self._recent[0]
        if step > earlier_step:
            rate = (step - earlier_step) / (now - then)
            left = terminal.duration((steps - step) / rate)
            status += f"  {rate * self._batch_size:,.0f} examples/s  {left} left"
        self.show(phase, status, step, steps)
