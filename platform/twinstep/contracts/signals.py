"""Receives requests to stop. They are only recorded: the loop decides when it is safe to leave."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, Self

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2, signal.SIGHUP)


@dataclass
class Pulse:
    """Tells the watchdog that the loop is making progress."""

    beats: int = 0
    saving: bool = False
    """Says that a checkpoint or an export is being written, which a signal never cuts short."""

    def beat(self) -> None:
        self.beats += 1

    @contextlib.contextmanager
    def while_saving(self) -> Iterator[None]:
        self.saving = True
        yield
        self.beat()
        self.saving = False


class Signals:
    def __init__(self, before_leaving: Callable[[], None] = lambda: None) -> None:
        """Takes a function to call before the process ends without having saved."""
        self.received: list[int] = []
        self.before_leaving, self.pulse = before_leaving, Pulse()
        self.left_to_rank_0: set[int] = set()
        """Holds the signals for which this rank never leaves unsaved, since rank 0 will end it."""

    def leave(self, number: int) -> NoReturn:
        """Ends the process at once, because of the signal `number`."""
        with contextlib.suppress(Exception):
            self.before_leaving()
            if sys.stdout.isatty():
                print("\x1b[?25h", flush=True)  # The progress bar hides the cursor.
        os._exit(128 + number)

    def __enter__(self) -> Self:
        # Python's handlers wait while the main thread compiles, so a thread reads the signals.
        reading, self._writing = os.pipe()
        os.set_blocking(self._writing, False)
        under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        heard = [n for n in STOP_SIGNALS if not (n == signal.SIGHUP and under_nohup)]
        self._previous: dict[int, Any] = {n: signal.signal(n, lambda *_: None) for n in heard}
        self._previous_descriptor = signal.set_wakeup_fd(self._writing)
        threading.Thread(target=self._listen, args=(reading,), daemon=True).start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        return self

    def __exit__(self, *error: object) -> None:
        signal.set_wakeup_fd(self._previous_descriptor)
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        os.close(self._writing)

    def _listen(self, descriptor: int) -> None:
        while byte := os.read(descriptor, 1):
            if byte[0] == signal.SIGINT and signal.SIGINT in self.received:
                self.leave(signal.SIGINT)
            if byte[0] in STOP_SIGNALS:
                self.received.append(byte[0])
        os.close(descriptor)


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """Blocks the stop signals while it is entered.

    A process that is started meanwhile inherits the block, and so loses no signal as it starts.
    """
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def die_with_parent(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
