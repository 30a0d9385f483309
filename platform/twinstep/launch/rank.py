"""The life of one rank."""

import signal
from collections.abc import Callable

from twinstep.config.checks import with_exports
from twinstep.config.schema import Config
from twinstep.launch import failures
from twinstep.launch.capture import captured, hush_frameworks
from twinstep.launch.failures import Failure
from twinstep.launch.signals import Signals
from twinstep.launch.world import World
from twinstep.runs.folder import RunFolder
from twinstep.training import runner
from twinstep.training.backend import Backend, backend_module, connect


def run_rank(
    run: RunFolder,
    world: World,
    signals: Signals,
    backend: Backend | None = None,
    work: str = "train",
) -> int | Failure:
    """Returns 0, or 128 + the signal that stopped the run, or what went wrong."""
    with captured(run.logs / f"rank-{world.rank}.log", visible=world.rank == 0):
        try:
            config = config_of(run)
            backend_module(config.backend.name, "backend")  # imports the framework
            hush_frameworks()
            backend = backend or connect(config.backend, world)
            complete = _task(work)(config, run, world, backend, signals)
            # Also keeps every rank alive until rank 0 has finished writing.
            received = {number for each in backend.gather(signals.received) for number in each}
        except Exception as error:
            failure = failures.from_exception(error, world.rank, world.size)
            if world.size > 1:
                failures.leave_note(run, world.rank, failure)
            return failure
    if complete:
        return 0
    # A job that is being cancelled must not be requeued, whatever else it was told.
    return 128 + (signal.SIGTERM if signal.SIGTERM in received else min(received))


def _task(work: str) -> Callable[[Config, RunFolder, World, Backend, Signals], bool]:
    from twinstep.inference.serving import serve

    return {"train": runner.train, "serve": serve}[work]


def config_of(run: RunFolder) -> Config:
    """The config that the command stored for its ranks, with the exports it needs filled in."""
    return with_exports(run.stored_config())
