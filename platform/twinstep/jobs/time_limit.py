"""Requeues a SLURM job before its time limit, saved or not, since SLURM itself never would."""

import contextlib
import os
import signal
import threading
import time

from twinstep import terminal
from twinstep.contracts.signals import Signals
from twinstep.errors import RunError
from twinstep.host import slurm
from twinstep.jobs.attempt import conclude
from twinstep.launch import failures
from twinstep.launch.failures import Failure
from twinstep.launch.process import exit_now
from twinstep.runs import lifecycle
from twinstep.runs.folder import RunFolder

WARNING = signal.SIGUSR2
_MOST_SECONDS_TO_REQUEUE = 30.0
_MOST_STARTS_WITHOUT_PROGRESS = 3
_POLL_SECONDS = 0.5


class TimeLimit:
    """Answers SLURM's warning, in the job's first task."""

    def __init__(self, run: RunFolder, signals: Signals, max_restarts: int) -> None:
        self._run, self._signals, self._max_restarts = run, signals, max_restarts
        self._first_step = self._saved_step()
        self._status: int | None = None

    def watch(self) -> None:
        """Starts a thread that requeues the job at the last moment, whatever it is doing."""
        threading.Thread(target=self._requeue_by_deadline, daemon=True).start()

    def is_near(self) -> bool:
        """Says whether SLURM has warned of the limit, and is not ending the job anyway."""
        return WARNING in self._signals.received and signal.SIGTERM not in self._signals.received

    def requeue(self) -> int:
        """Requeues the job, or else fails the run, and returns the exit status. It acts once."""
        with self._run.updating:
            if self._status is None:
                reason = self._reason_to_end() or self._ask_slurm()
                self._status = self._fail(reason) if reason else 0
            return self._status

    def _requeue_by_deadline(self) -> None:
        while not self.is_near():
            time.sleep(_POLL_SECONDS)
        left = _seconds_left()
        margin = min(_MOST_SECONDS_TO_REQUEUE, left / 4)
        while left > margin + 1:
            time.sleep(min(left - margin, 60))
            left = _seconds_left()
        last_resort = threading.Timer(left / 2, self._requeue_unrecorded)
        last_resort.daemon = True
        last_resort.start()
        # The lock is held to the end, so that no other thread changes the summary afterwards.
        with self._run.updating:
            if self.is_near() and self._status is None and self._run.state().status != "finished":
                activity = "saving" if self._signals.pulse.saving else "busy"
                terminal.warn(
                    f"The job has {left:.0f} s left and is still {activity}, so it leaves with "
                    f"what it saved at step {self._saved_step()}. To give it longer after SLURM's "
                    "warning, raise hydra.launcher.signal_delay_s."
                )
                exit_now(self.requeue())
        last_resort.cancel()

    def _requeue_unrecorded(self) -> None:
        """Touches no file, since a disk that holds up a save may hold up the summary too."""
        if self.is_near() and slurm.restart_count() < self._max_restarts:
            with contextlib.suppress(RunError):
                slurm.requeue_this_job()
                os._exit(0)

    def _saved_step(self) -> int:
        state = self._run.state()
        return state.rewind_to or state.checkpoint

    def _reason_to_end(self) -> str | None:
        step = self._saved_step()
        with self._run.editing() as state:
            state.stuck_at += [step] * (step == self._first_step)
        if state.stuck_at.count(step) >= _MOST_STARTS_WITHOUT_PROGRESS:
            return (
                f"The job met its time limit {_MOST_STARTS_WITHOUT_PROGRESS} times without saving "
                f"anything after step {step}, so it is not requeued again. If a save takes too "
                "long, raise hydra.launcher.signal_delay_s or lower checkpoint.every_minutes. If "
                "starting, compiling, an evaluation or the export does, raise "
                "hydra.launcher.timeout_min. Then repeat the command."
            )
        if slurm.restart_count() >= self._max_restarts:
            return (
                f"The job met its time limit after {slurm.restart_count()} restart(s), the most "
                "that hydra.launcher.max_num_timeout allows. Repeat the command to continue."
            )
        return None

    def _ask_slurm(self) -> str | None:
        lifecycle.requeue(self._run)
        try:
            slurm.requeue_this_job()
        except RunError as error:
            lifecycle.revoke_requeue(self._run)
            return f"The job met its time limit, and {error}. Repeat the command to continue."
        return None

    def _fail(self, reason: str) -> int:
        failure = Failure(time.time(), 1, reason)
        failures.leave_note(self._run, 0, failure)  # The other ranks report it as their cause.
        return conclude(self._run, failure)


def _seconds_left() -> float:
    """Asks SLURM until it answers, as a busy controller may not."""
    while True:
        with contextlib.suppress(RunError):
            return slurm.seconds_left()
        time.sleep(2)
