"""One attempt at an admitted run, in this process or in ranks that it starts."""

import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

from twinstep import terminal
from twinstep.errors import UsageError
from twinstep.launch import failures, slurm, world
from twinstep.launch.failures import Failure
from twinstep.launch.order import Order
from twinstep.launch.signals import Signals, die_with_parent
from twinstep.launch.supervisor import supervise
from twinstep.launch.world import World
from twinstep.report.page import write_sweep_report_if_last
from twinstep.runs.folder import RunFolder
from twinstep.runs.lock import Lock


def stop_signals(run: RunFolder) -> Signals:
    return Signals(before_leaving=lambda: run.update(status="stopped"))


def attempt(run: RunFolder, processes: int, signals: Signals, lock: Lock) -> int:
    """Returns the exit status."""
    failures.clear_notes(run)
    if processes > 1:
        outcome = supervise(run, processes, signals, [lock.descriptor])
    else:
        from twinstep.launch.rank import run_rank

        outcome = run_rank(run, World(), signals)
    failures.clear_notes(run)
    return conclude(run, outcome)


def conclude(run: RunFolder, outcome: int | Failure) -> int:
    if isinstance(outcome, Failure):
        failures.mark_failed(run, outcome.message)
        outcome.show()
        return outcome.status
    return outcome


def conclude_among_peers(run: RunFolder, outcome: int | Failure) -> int:
    """With no supervisor, each rank that fails records the earliest failure that it can see."""
    if isinstance(outcome, Failure) and (first := failures.first_noted(run) or outcome) != outcome:
        failures.mark_failed(run, first.message)
        return first.status
    return conclude(run, outcome)


def leave(status: int) -> NoReturn:
    """Skips the frameworks' exit hooks, which wait for ranks that may be dead."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(status)


def obey(fields: dict[str, Any]) -> NoReturn:
    """The entry point of every process that Twinstep starts."""
    order = Order(**fields)
    run = RunFolder(Path(order.run))
    if order.parent:
        die_with_parent(order.parent)
    with stop_signals(run) as signals:
        try:
            status = _as_rank(run, order, signals) if order.world else _as_job(run, order, signals)
        except UsageError as error:
            terminal.complain(str(error))
            status = 2
        leave(status)


def _as_rank(run: RunFolder, order: Order, signals: Signals) -> int:
    from twinstep.launch.rank import run_rank

    outcome = run_rank(run, World(**order.world or {}), signals, work=order.work)
    return outcome.status if isinstance(outcome, Failure) else outcome


def _as_job(run: RunFolder, order: Order, signals: Signals) -> int:
    from twinstep.launch.rank import config_of, run_rank

    on_slurm = order.max_restarts is not None
    place = world.detect() if on_slurm else None
    leads = not place or place.rank == 0
    with contextlib.ExitStack() as stack:
        if leads:
            lock = stack.enter_context(Lock(run.path, patience=30))
            failures.clear_notes(run)
            run.update(job=slurm.this_job() if on_slurm else None)
        if place:
            status = conclude_among_peers(run, run_rank(run, place, signals))
        else:
            status = attempt(run, config_of(run).backend.processes_per_node, signals, lock)
    if on_slurm and leads and status < 128:
        write_sweep_report_if_last(run, run.stored_config()["run"]["root"])
    if order.max_restarts is None or status < 128:
        return status
    if leads and status == 128 + signal.SIGUSR2 and signal.SIGTERM not in signals.received:
        return _requeue(run, order.max_restarts)
    return 0  # SLURM knows that it cancelled or preempted the job


def _requeue(run: RunFolder, max_restarts: int) -> int:
    if slurm.restart_count() >= max_restarts:
        message = (
            f"The job met its time limit after {slurm.restart_count()} restart(s), the most that "
            "hydra.launcher.max_num_timeout allows. Repeat the command to continue."
        )
        return conclude(run, Failure(0, 1, message))
    run.update(status="queued")
    slurm.requeue_this_job()
    return 0
