"""Runs a task on one rank, with its log, its connection and its record of failure."""

import pkgutil
import signal
from collections.abc import Callable
from typing import Any

from twinstep.config.schema import Config
from twinstep.contracts.backend import Backend
from twinstep.contracts.ranks import World
from twinstep.contracts.signals import Signals
from twinstep.experiment.needs import with_exports
from twinstep.host.redaction import revealed
from twinstep.launch import breakpoints, failures
from twinstep.launch.capture import captured
from twinstep.launch.connection import connect_rank, meet_ranks
from twinstep.launch.failures import Failure
from twinstep.launch.watchdog import watched
from twinstep.runs.folder import RunFolder

Task = Callable[[Config, RunFolder, World, Backend, Signals], bool]
"""Describes a top-level function that every rank calls. A signal makes it return False."""


def run_rank(
    task: Task, run: RunFolder, world: World, signals: Signals, backend: Backend | None = None
) -> int | Failure:
    """Runs a task, and returns 0, or 128 + the signal that stopped it, or its `Failure`."""
    with captured(run.logs / f"rank-{world.rank}.log", visible=world.rank == 0):
        try:
            config = config_of(run)
            with (
                watched(config.run, run, world, signals),
                breakpoints.handled(config.backend, run, world.rank),
            ):
                backend = backend or connect_rank(config.backend, meet_ranks(config.backend, world))
                complete = task(config, run, world, backend, signals)
                # This also keeps every rank alive until rank 0 has finished writing.
                received = {n for each in backend.gather(signals.received) for n in each}
        except BaseException as error:  # The user's code may call `sys.exit`.
            failure = failures.from_exception(error, world.rank, world.size)
            if world.size > 1:
                failures.leave_note(run, world.rank, failure)
            return failure
    if complete:
        return 0
    # A job that is being cancelled must not be requeued, whatever else it was told.
    return 128 + (signal.SIGTERM if signal.SIGTERM in received else min(received))


def supervised_rank(run: RunFolder, signals: Signals, task: str, world: dict[str, Any]) -> int:
    """Runs a task in a process that a supervisor has started, and returns the exit status."""
    outcome = run_rank(pkgutil.resolve_name(task), run, World(**world), signals)
    return outcome.status if isinstance(outcome, Failure) else outcome


def config_of(run: RunFolder) -> Config:
    """Reads the config that the command stored for its ranks, with its needs as paths."""
    return with_exports(revealed(run.stored_config()))
