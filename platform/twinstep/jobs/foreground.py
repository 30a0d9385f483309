"""Trains a single run, from a command that a user typed or that torchrun or srun repeated."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from twinstep import terminal
from twinstep.config.schema import Config
from twinstep.contracts.ranks import World
from twinstep.contracts.signals import Signals
from twinstep.errors import UsageError
from twinstep.experiment.checks import check_batches
from twinstep.experiment.inputs import StaleResults
from twinstep.host import files, slurm
from twinstep.jobs.attempt import attempt, attempt_among_peers
from twinstep.launch import failures, world
from twinstep.launch.capture import captured
from twinstep.launch.connection import connect_rank, meet_ranks
from twinstep.launch.process import exit_now, stop_signals
from twinstep.results.closing import show_result
from twinstep.runs import continuation, identity, lifecycle, provenance
from twinstep.runs.debug_runs import Branch
from twinstep.runs.folder import RunFolder
from twinstep.runs.lifecycle import Queued
from twinstep.runs.lock import Lock
from twinstep.runs.metrics_log import warn_of_lost_rows


def train_here(config: Config, command: str, branch: Branch | None = None) -> int:
    world.check_one_machine(config.backend)
    with _opened(config, command, branch) as opened:
        if not opened:
            return 0
        queued, lock = opened
        with stop_signals(queued.run) as signals:
            status = attempt(queued.run, config.backend.processes_per_node, signals, lock)
        if status == 2:
            queued.undo()
        return status


def join(config: Config, command: str, place: World, branch: Branch | None = None) -> None:
    """Trains as one of the ranks that torchrun or srun started, and then exits.

    Every rank has composed the config, but only rank 0 chooses and opens the folder.
    """
    config = replace(config, backend=world.fitted(config.backend, place))
    check_batches(config)
    place = meet_ranks(config.backend, place)
    with Signals() as signals, contextlib.ExitStack() as stack:
        # There is no log yet, and a framework that aborts says why on the standard error.
        with captured(None, visible=False, errors=False):
            backend = connect_rank(config.backend, place)
        opened, decision = None, 0
        if place.rank == 0:
            try:
                opened = stack.enter_context(_opened(config, command, branch))
            except UsageError as error:
                terminal.complain(str(error))
                decision = 2
        with captured(None, visible=False):
            folder, status = backend.gather([opened and str(opened[0].run.path), decision])[0]
        if folder:
            signals.before_leaving = lambda: lifecycle.stop(RunFolder(Path(folder)))
            status = attempt_among_peers(RunFolder(Path(folder)), place, signals, backend)
        if opened and status == 2:
            failures.clear_notes(opened[0].run)
            opened[0].undo()
    exit_now(status)


@contextlib.contextmanager
def _opened(
    config: Config, command: str, branch: Branch | None
) -> Iterator[tuple[Queued, Lock] | None]:
    """Queues the run and holds its lock. Yields nothing if the run has no more to do."""
    run = identity.choose_folder(config)
    if not continuation.has_work_left(config, run):
        _show_earlier_result(config, run)
        yield None
        return
    if not run.exists():
        if not config.debug:
            _mention_previous(config, run)
            _mention_relative(config, run, command)
    elif (job := run.state().job) and job in slurm.queued_jobs():
        raise UsageError(
            f"{run} belongs to SLURM job {job}. Wait for it, or: twinstep cancel {run}"
        )
    made = files.make_folder(run.path)
    try:
        with Lock(run.path) as lock:
            failures.clear_notes(run)
            yield lifecycle.queue(config, run, command, branch=branch), lock
    finally:
        files.remove_if_empty(made)


def _show_earlier_result(config: Config, run: RunFolder) -> None:
    show_result(run, config.main_metrics)
    terminal.say("There is nothing left to do. To train again in a new folder, add run.fresh=true.")
    provenance.warn_of_changed_source(run, state := run.state())
    StaleResults().warn(config, run)
    if state.status == "finished":
        warn_of_lost_rows(run.metrics_file, state.step)


def _mention_previous(config: Config, run: RunFolder) -> None:
    previous = identity.previous_generation(config, run)
    if not previous or not previous.exists():
        return
    with contextlib.suppress(UsageError):
        if changes := identity.changed_defaults(config, previous):
            terminal.warn(
                f"This is a new run, because defaults in your code have changed since {previous}:"
                f"{identity.describe(changes)}"
            )
        elif (state := previous.state()).status != "finished" and state.checkpoint:
            terminal.warn(
                f"This is a new run, although {previous} is unfinished at step "
                f"{state.checkpoint}. To continue that one, put run.dir={previous} in the place "
                "of run.fresh=true."
            )


def _mention_relative(config: Config, run: RunFolder, command: str) -> None:
    if config.run.dir or config.run.fresh or not (found := identity.similar_run(config, run)):
        return
    other, keys = found
    accept = " run.accept_changes=true" if identity.LENGTH_KEY in keys else ""
    terminal.say(
        f"This is a new run, but one differs only in {', '.join(keys)}. To continue that one: "
        f"{command} run.dir={other}{accept}"
    )
