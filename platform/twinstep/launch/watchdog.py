"""Ends a rank that makes no progress, or that does not answer a signal in time."""

import contextlib
import faulthandler
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator

from twinstep import terminal
from twinstep.config.schema import RunConfig
from twinstep.contracts.ranks import World
from twinstep.contracts.signals import Signals, signals_held
from twinstep.launch import breakpoints, failures, sentinel
from twinstep.runs import lifecycle
from twinstep.runs.folder import RunFolder

_POLL_SECONDS = 0.5
_SECONDS_FOR_OTHER_RANKS = 5.0
"""Gives the other ranks time to write their stacks before they notice that this one is gone."""
_SECONDS_FOR_THE_THREAD = 30.0
"""Lets the thread, which ends a rank more gently, act before the sentinel does."""
_LOG = 2
"""Holds the descriptor that leads to the rank's log."""


@contextlib.contextmanager
def watched(settings: RunConfig, run: RunFolder, world: World, signals: Signals) -> Iterator[None]:
    """Watches the rank from a thread, and makes a crash write its stack to the log."""
    watchdog, done = _Watchdog(settings, run, world, signals), threading.Event()
    faulthandler.enable(_LOG)
    with _sentinel(settings.stall_minutes, run) as report_alive:
        thread = threading.Thread(target=watchdog.watch, args=(done, report_alive), daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


@contextlib.contextmanager
def _sentinel(minutes: float | None, run: RunFolder) -> Iterator[Callable[[], object]]:
    """Starts the process that takes over if the thread cannot run, and yields its heartbeat."""
    if not minutes:
        yield lambda: None
        return
    message = _explained(f"hung in native code for run.stall_minutes={minutes:g}", run)
    seconds = 60 * minutes + _SECONDS_FOR_THE_THREAD
    arguments = map(str, (sentinel.__file__, os.getpid(), seconds, run.path, message, *sys.path))
    command = [sys.executable, "-P", *arguments]
    with signals_held():
        process = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stderr=sys.stderr)

    def report_alive() -> None:
        with contextlib.suppress(OSError):
            assert process.stdin
            process.stdin.write(b".")

    try:
        yield report_alive
    finally:
        process.kill()
        process.communicate()


def _explained(cause: str, run: RunFolder) -> str:
    return (
        f"The run {cause}. Each rank's stack is in {terminal.pasteable(run.logs)}. "
        "Repeat the command to continue from the last checkpoint."
    )


class _Watchdog:
    def __init__(self, settings: RunConfig, run: RunFolder, world: World, signals: Signals) -> None:
        self._settings, self._run, self._world, self._signals = settings, run, world, signals

    def watch(self, done: threading.Event, report_alive: Callable[[], object]) -> None:
        pulse, minutes = self._signals.pulse, self._settings.stall_minutes
        beats, idle, unanswered = 0, 0.0, 0.0
        # Time is counted in polls, so that a suspended job is not taken for a stalled one.
        while not done.wait(_POLL_SECONDS):
            if beats != pulse.beats:
                beats, idle, unanswered = pulse.beats, 0.0, 0.0
            idle += _POLL_SECONDS
            unanswered += _POLL_SECONDS * bool(self._signals.received and not pulse.saving)
            if (
                minutes
                and beats
                and idle > 60 * minutes
                and not breakpoints.mark(self._run).exists()
            ):
                self._fail(f"made no progress for run.stall_minutes={minutes:g}")
            if unanswered > self._settings.signal_seconds:
                self._give_up_on_signals()
                unanswered = 0.0
            report_alive()

    def _fail(self, cause: str) -> None:
        failure = failures.Failure(time.time(), 1, self._with_stacks(cause))
        with contextlib.suppress(Exception):
            if self._world.size > 1:
                failures.leave_note(self._run, self._world.rank, failure)
            if self._world.size == 1 or self._world.launcher != "twinstep":
                failure.show()
            lifecycle.fail(self._run, failure.message)
        self._wait_for_other_ranks()
        os._exit(1)

    def _give_up_on_signals(self) -> None:
        for number in self._signals.received:
            if number not in self._signals.left_to_rank_0:
                self._abandon(number)
        self._with_stacks("has not answered a signal, and waits for rank 0")

    def _abandon(self, number: int) -> None:
        seconds, name = self._settings.signal_seconds, signal.Signals(number).name
        cause = f"did not answer {name} within run.signal_seconds={seconds:g}, and leaves unsaved"
        terminal.warn(self._with_stacks(cause))
        self._wait_for_other_ranks()
        self._signals.leave(number)

    def _with_stacks(self, cause: str) -> str:
        os.write(_LOG, f"This rank {cause}. Its threads are here:\n".encode())
        faulthandler.dump_traceback(_LOG)
        return _explained(cause, self._run)

    def _wait_for_other_ranks(self) -> None:
        time.sleep(_SECONDS_FOR_OTHER_RANKS * (self._world.size > 1))
