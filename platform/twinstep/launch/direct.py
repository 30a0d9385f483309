"""A single run, from the command that a user typed or that torchrun or srun repeated."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from twinstep import terminal
from twinstep.config.checks import check_batches
from twinstep.config.schema import Config
from twinstep.errors import UsageError
from twinstep.launch import failures, slurm, world
from twinstep.launch.attempt import attempt, conclude_among_peers, leave, stop_signals
from twinstep.launch.capture import captured
from twinstep.launch.signals import Signals
from twinstep.launch.world import World
from twinstep.runs import admission, identity, provenance
from twinstep.runs.admission import Admission
from twinstep.runs.folder import RunFolder
from twinstep.runs.lock import Lock
from twinstep.training import overview
from twinstep.training.backend import connect


def train_here(config: Config, command: str) -> int:
    world.check_one_machine(config.backend)
    with _opened(config, command) as opened:
        if not opened:
            return 0
        admitted, lock = opened
        with stop_signals(admitted.run) as signals:
            status = attempt(admitted.run, config.backend.processes_per_node, signals, lock)
        if status == 2:
            admitted.undo()
        return status


def join(config: Config, command: str, place: World) -> None:
    """Every rank has composed the config, but only rank 0 chooses and opens the folder."""
    from twinstep.launch.rank import run_rank

    config = replace(config, backend=world.fitted(config.backend, place))
    check_batches(config)
    with Signals() as signals, contextlib.ExitStack() as stack:
        with captured(None, visible=False):
            backend = connect(config.backend, place)
        opened, decision = None, 0
        if place.rank == 0:
            try:
                opened = stack.enter_context(_opened(config, command))
            except UsageError as error:
                terminal.complain(str(error))
                decision = 2
        with captured(None, visible=False):
            folder, status = backend.gather([opened and str(opened[0].run.path), decision])[0]
        if folder:
            run = RunFolder(Path(folder))
            status = conclude_among_peers(run, run_rank(run, place, signals, backend))
        if opened and status == 2:
            failures.clear_notes(opened[0].run)
            opened[0].undo()
    leave(status)


@contextlib.contextmanager
def _opened(config: Config, command: str) -> Iterator[tuple[Admission, Lock] | None]:
    """The run's admission and lock, or nothing if it has no more to do."""
    run = identity.choose_folder(config)
    if not admission.review(config, run):
        _show_earlier_result(run)
        yield None
        return
    if not run.exists():
        _mention_relative(config, run, command)
    elif (job := run.summary()["job"]) and job in slurm.queued_jobs():
        raise UsageError(
            f"{run} belongs to SLURM job {job}. Wait for it, or: twinstep cancel {run}"
        )
    made = admission.make_folder(run.path)
    try:
        with Lock(run.path) as lock:
            failures.clear_notes(run)
            yield admission.admit(config, run, command), lock
    finally:
        admission.remove_if_empty(made)


def _show_earlier_result(run: RunFolder) -> None:
    overview.show_result(run)
    terminal.say("There is nothing left to do. To train again in a new folder, add run.fresh=true.")
    provenance.warn_of_changed_source(run, run.summary())


def _mention_relative(config: Config, run: RunFolder, command: str) -> None:
    if config.run.dir or config.run.fresh or not (found := identity.near_relative(config, run)):
        return
    other, keys = found
    accept = " run.accept_changes=true" if identity.LENGTH_KEY in keys else ""
    terminal.say(
        f"This is a new run, but one differs only in {', '.join(keys)}. To continue that one: "
        f"{command} run.dir={other}{accept}"
    )
