"""Trains a run that a sweep has queued, in the process that this machine or SLURM starts for it."""

import contextlib
import signal

from twinstep.contracts.signals import Signals
from twinstep.host import slurm
from twinstep.jobs.attempt import attempt, attempt_among_peers, conclude
from twinstep.launch import failures, world
from twinstep.launch.failures import Failure
from twinstep.launch.rank import config_of
from twinstep.report.page import write_sweep_report_if_last
from twinstep.runs import lifecycle
from twinstep.runs.folder import RunFolder
from twinstep.runs.lock import Lock

_SECONDS_FOR_THE_LOCK = 30


def local_job(run: RunFolder, signals: Signals) -> int:
    """Trains a trial in its process on this machine, and returns the exit status."""
    with contextlib.ExitStack() as stack:
        lock = _take_over(run, None, stack)
        return attempt(run, config_of(run).backend.processes_per_node, signals, lock)


def slurm_job(run: RunFolder, signals: Signals, max_restarts: int) -> int:
    """Trains a trial in each task of a SLURM job. The job requeues itself at its time limit."""
    place = world.detect()
    if place and place.rank > 0:
        status = attempt_among_peers(run, place, signals)
        return status if status < 128 else 0

    def leave_unsaved() -> None:
        lifecycle.stop(run)
        if _at_time_limit(signals):
            _requeue(run, max_restarts)

    signals.before_leaving = leave_unsaved
    with contextlib.ExitStack() as stack:
        lock = _take_over(run, slurm.this_job(), stack)
        if place:
            status = attempt_among_peers(run, place, signals)
        else:
            status = attempt(run, config_of(run).backend.processes_per_node, signals, lock)
    if status < 128:
        write_sweep_report_if_last(run, run.stored_config()["run"]["root"])
        return status
    if status == 128 + signal.SIGUSR2 and signal.SIGTERM not in signals.received:
        return _requeue(run, max_restarts)
    return 0  # SLURM knows that it cancelled or preempted the job.


def _at_time_limit(signals: Signals) -> bool:
    return signal.SIGUSR2 in signals.received and signal.SIGTERM not in signals.received


def _take_over(run: RunFolder, job: str | None, stack: contextlib.ExitStack) -> Lock:
    lock = stack.enter_context(Lock(run.path, patience=_SECONDS_FOR_THE_LOCK))
    failures.clear_notes(run)
    with run.editing() as state:
        state.job = job
    return lock


def _requeue(run: RunFolder, max_restarts: int) -> int:
    if slurm.restart_count() >= max_restarts:
        message = (
            f"The job met its time limit after {slurm.restart_count()} restart(s), the most that "
            "hydra.launcher.max_num_timeout allows. Repeat the command to continue."
        )
        return conclude(run, Failure(0, 1, message))
    lifecycle.requeue(run)
    slurm.requeue_this_job()
    return 0
