"""Makes every change of a run's status.

    queued → running → finished, stopped or failed

A queued run can also be stopped or fail before it starts, and any run can be queued again.
"""

import contextlib
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from twinstep.config.schema import Config
from twinstep.config.serialization import to_dict, training_settings
from twinstep.errors import UsageError
from twinstep.host import files, formats, slurm
from twinstep.runs import continuation, identity, provenance
from twinstep.runs.debug_runs import Branch
from twinstep.runs.folder import RunFolder
from twinstep.runs.lock import LOCK_NAME
from twinstep.runs.state import Change, Request, RunState, Status


@dataclass(frozen=True)
class Queued:
    """Holds a run that has just been queued, with what it takes to undo that."""

    run: RunFolder
    before: dict[Path, str]
    """Holds the summary and the config as they were. A new run had neither."""
    attempts: int

    def undo(self) -> None:
        """Leaves no trace of an attempt that was refused before it began."""
        if len(self.run.state().attempts) > self.attempts:
            return
        for path, text in self.before.items():
            files.write_text(path, text)
        if not self.before:
            files.remove(self.run.logs)
            records = self.run.config_file, self.run.summary_file, self.run.metrics_file
            for path in (
                *records,
                self.run.path / formats.SPARE_SUMMARY,
                self.run.path / LOCK_NAME,
            ):
                path.unlink(missing_ok=True)


def queue(
    config: Config,
    run: RunFolder,
    command: str,
    sweep: str | None = None,
    branch: Branch | None = None,
) -> Queued:
    """Stores a config for the next attempt. The caller holds the lock of a run that has work."""
    records = run.config_file, run.summary_file, run.path / formats.SPARE_SUMMARY
    before = {path: path.read_text("utf-8", "replace") for path in records if path.exists()}
    state = RunState(status="queued", step=0, metrics={}, id=secrets.token_hex(6))
    rewind = None
    if run.exists():
        state = run.state().model_copy(update={"status": "queued"})
        rewind = continuation.rewind_step(config, run)
        differences = identity.differences(config, run)
        if differences or rewind:
            state.kept_lengths = continuation.kept_lengths(config, run)
        if differences:
            step = rewind or state.checkpoint
            change = Change(step=step, time=provenance.now(), differences=differences)
            state.changes.append(change)
    _note_location(config, run, state)
    state.error = state.stopped_early = state.job = state.requeued_by = None
    state.stuck_at = []
    state.sweep = sweep or state.sweep
    state.settings = training_settings(config)
    state.request = Request(command=command, revision=provenance.revision())
    unfinished_rewind = config.run.resume_from and state.rewind_to
    state.rewind_to = rewind or unfinished_rewind
    state.resumed_from = config.run.resume_from
    run.write_state(state)
    run.store_config(to_dict(config))
    if branch:
        branch.begin(config, run)
    return Queued(run, before, len(state.attempts))


def requeue(run: RunFolder) -> None:
    """Marks a run as waiting for SLURM to start its job again.

    The job's present tasks may fail as they are ended, but can no longer change the status.
    """
    with _becoming(run, "queued") as state:
        state.requeued_by = slurm.this_start()


def revoke_requeue(run: RunFolder) -> None:
    """Lets a job that SLURM would not requeue change its run's status again."""
    with run.editing() as state:
        state.requeued_by = None


def starting(run: RunFolder) -> contextlib.AbstractContextManager[RunState]:
    """Marks a run as running, together with what the caller records about the attempt."""
    return _becoming(run, "running")


def ending(run: RunFolder, status: Status) -> contextlib.AbstractContextManager[RunState]:
    """Marks how an attempt ended, together with what the caller records about its results."""
    return _becoming(run, status)


def stop(run: RunFolder) -> None:
    """Marks a run as stopped although no attempt could say so, as when it is cancelled early."""
    with _becoming(run, "stopped"):
        pass


def fail(run: RunFolder, error: str) -> None:
    # On a full disk, the caller must still get to show the error.
    with contextlib.suppress(OSError), _becoming(run, "failed") as state:
        state.error = error


@contextlib.contextmanager
def _becoming(run: RunFolder, status: Status) -> Iterator[RunState]:
    with run.updating:
        state = run.state().model_copy(update={"status": status})
        superseded = state.requeued_by and state.requeued_by == slurm.this_start()
        yield state
        if not superseded:
            run.write_state(state)


def _note_location(config: Config, run: RunFolder, state: RunState) -> None:
    """Records where the run and its checkpoints now are. A copy becomes a run of its own."""
    location = run.path.resolve()
    if _is_copy(location, state):
        state.id = secrets.token_hex(6)
    home = f"{config.checkpoint.dir.rstrip('/')}/{state.id}" if config.checkpoint.dir else "."
    if home != state.checkpoint_home and state.checkpoint:
        state.inherited_checkpoints[state.checkpoint_home] = state.checkpoint
    state.location, state.checkpoint_home = str(location), home


def _is_copy(location: Path, state: RunState) -> bool:
    original = RunFolder(Path(state.location or location))
    try:
        return original.path.resolve() != location and original.state().id == state.id
    except (UsageError, OSError):
        return False
