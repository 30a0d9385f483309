"""Shows the progress of tokenising, in the process that does it and in those that wait for it.

Any rank may get the cache's lock, but the user sees only what rank 0 prints.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from twinstep.caching import Meter

_SECONDS_BETWEEN_LOOKS = 0.5


@dataclass(frozen=True)
class Progress:
    task: str
    total_bytes: int
    folder: Path
    """Names the cache's entry, where the working process leaves its counts for the others."""

    @contextlib.contextmanager
    def working(self) -> Iterator[Callable[[int, int], None]]:
        """Yields a function that takes the number of new tokens, and of all bytes read so far."""

        def advance(tokens: int, position: int) -> None:
            meter.done, meter.total = position, self.total_bytes
            meter.tick(tokens)
            (self.folder / "progress").write_text(f"{meter.count} {position}")

        with Meter(self.task, "tokens") as meter:
            yield advance

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Shows another process's progress, if the block takes more than a moment."""
        over = threading.Event()
        thread = threading.Thread(target=self._follow, args=[over], daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()

    def _follow(self, over: threading.Event) -> None:
        if over.wait(_SECONDS_BETWEEN_LOOKS):
            return
        with Meter(f"{self.task}, in another process", "tokens") as meter:
            meter.total, is_over = self.total_bytes, False
            while not is_over:
                is_over = over.wait(_SECONDS_BETWEEN_LOOKS)
                with contextlib.suppress(OSError, ValueError):  # It is absent, or being written.
                    count, meter.done = map(int, (self.folder / "progress").read_text().split())
                    meter.tick(count - meter.count)
