"""Trains a run that a sweep has queued, in the process that this machine or SLURM starts for it."""

import contextlib
import signal

from twinstep.contracts.signals import Signals
from twinstep.host import slurm
from twinstep.jobs.attempt import attempt, attempt_among_peers
from twinstep.jobs.time_limit import WARNING, TimeLimit
from twinstep.launch import failures, world
from twinstep.launch.process import exit_now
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
        # If this task left first, srun would kill rank 0 before that could requeue the job.
        signals.left_to_rank_0.add(WARNING)
        status = attempt_among_peers(run, place, signals)
        return status if status < 128 else 0

    limit = TimeLimit(run, signals, max_restarts)

    def leave_unsaved() -> None:
        if limit.is_near():
            exit_now(limit.requeue())
        lifecycle.stop(run)

    signals.before_leaving = leave_unsaved
    limit.watch()
    with contextlib.ExitStack() as stack:
        lock = _take_over(run, slurm.this_job(), stack)
        if place:
            status = attempt_among_peers(run, place, signals)
        else:
            status = attempt(run, config_of(run).backend.processes_per_node, signals, lock)
    if status < 128:
        write_sweep_report_if_last(run, run.stored_config()["run"]["root"])
        return status
    if status == 128 + WARNING and signal.SIGTERM not in signals.received:
        return limit.requeue()
    return 0  # SLURM knows that it cancelled or preempted the job.


def _take_over(run: RunFolder, job: str | None, stack: contextlib.ExitStack) -> Lock:
    lock = stack.enter_context(Lock(run.path, patience=_SECONDS_FOR_THE_LOCK))
    failures.clear_notes(run)
    with run.editing() as state:
        state.job = job
    return lock
