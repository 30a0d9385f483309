"""Drives every sweep: it checks trials, submits those with work left, waits and reports."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from twinstep import terminal
from twinstep.contracts.signals import Signals
from twinstep.errors import RunError, UsageError
from twinstep.experiment.inputs import StaleResults
from twinstep.host import files, formats
from twinstep.jobs.trials import Trial, label, with_needs
from twinstep.report.page import write_own_report
from twinstep.results import tables
from twinstep.results.records import own_records
from twinstep.runs import continuation, identity, lifecycle
from twinstep.runs.folder import SWEEP_FILE, SWEEPS, RunFolder
from twinstep.runs.lock import Lock
from twinstep.runs.state import Differences
from twinstep.sweeps.executor import Executor
from twinstep.sweeps.local import LocalExecutor, LocalSettings
from twinstep.sweeps.snapshot import snapshot


class Sweep:
    def __init__(self, folder: Path, executor: Executor, user_folders: Sequence[str]) -> None:
        self.folder, self.executor, self._user_folders = folder, executor, user_folders
        self._runs: dict[str, dict[str, str]] = {}
        self._import_path: list[str] | None = None
        self._signals = Signals()

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        files.make_folder(self.folder)
        with Lock(self.folder), self._signals:
            if (self.folder / SWEEP_FILE).exists():
                self._runs = formats.read_versioned(self.folder / SWEEP_FILE)["runs"]
            yield

    def submit(self, trials: Sequence[Trial]) -> None:
        everything = with_needs(trials)
        self.executor.check(everything, self.folder)
        idle = [trial for trial in everything if not self.executor.follow(trial)]
        due = [trial for trial in idle if continuation.has_work_left(trial.config, trial.run)]
        stale = StaleResults()
        for trial in (each for each in idle if each not in due):
            stale.warn(trial.config, trial.run)
        _mention_changed_defaults(trial for trial in due if not trial.run.exists())
        if len(due) < len(everything):
            done, busy = len(idle) - len(due), len(everything) - len(idle)
            terminal.say(f"{done} done, {busy} already queued or running, {len(due)} to submit.")
        self._runs |= {str(trial.run.path): trial.varied for trial in everything}
        record = {"format_version": formats.FORMAT_VERSION, "runs": self._runs}
        files.write_json(self.folder / SWEEP_FILE, record)
        if due and not self._import_path:
            self._import_path = snapshot(self.folder / "code", self._user_folders)
        made = [files.make_folder(trial.run.path) for trial in due]
        queued = [self._queue(trial) for trial in due]
        try:
            self.executor.submit(due, self.folder, self._import_path or [])
        except UsageError:
            for each, folders in reversed(list(zip(queued, made, strict=True))):
                if not each.run.state().job:
                    each.undo()
                    files.remove_if_empty(folders)
            raise

    def _queue(self, trial: Trial) -> lifecycle.Queued:
        group = self.folder.name if trial.varied else None
        with Lock(trial.run.path):
            return lifecycle.queue(trial.config, trial.run, trial.command, group, trial.branch)

    def wait(self, until: Callable[[set[RunFolder]], bool] = lambda active: not active) -> None:
        """Polls until `until`, given the active trials, returns true. A signal ends the command."""
        while not self._signals.received and not until(self.executor.active()):
            deadline = time.monotonic() + self.executor.poll_seconds
            while time.monotonic() < deadline and not self._signals.received:
                time.sleep(0.05)
        if self._signals.received:
            if self.executor.interrupt(self._signals.received[0]):
                while self.executor.active():
                    time.sleep(self.executor.poll_seconds)
                terminal.say("The sweep is stopped. Repeat the command to continue it.")
            else:
                self.say_how_to_return()
            raise SystemExit(128 + self._signals.received[0])

    def say_how_to_return(self) -> None:
        terminal.say(
            "The jobs go on without this command. Repeat it to see their status, or end them: "
            f"twinstep cancel {terminal.pasteable(self.folder)}"
        )


def _mention_changed_defaults(new: Iterable[Trial]) -> None:
    changes: Differences = {}
    for trial in new:
        if previous := identity.previous_generation(trial.config, trial.run):
            changes |= identity.changed_defaults(trial.config, previous)
    if changes:
        described = identity.describe(changes)
        terminal.warn(f"These are new runs, because defaults in your code have changed:{described}")


def sweep_folder(trial: Trial, *defined_by: Any) -> Path:
    run = trial.config.run
    return Path(run.root, SWEEPS, f"{run.experiment}-{identity.short_hash(defined_by)}")


def grid_folder(trials: Sequence[Trial]) -> Path:
    return sweep_folder(trials[0], sorted(trial.run.path.name for trial in trials))


def run_grid(trials: Sequence[Trial], executor: Executor, user_folders: Sequence[str]) -> None:
    folder = grid_folder(trials)
    sweep = Sweep(folder, executor, user_folders)
    executor.check(with_needs(trials), folder)
    with sweep.opened():
        sweep.submit(trials)
        if not executor.detached:
            sweep.wait()
    show_table(trials)
    if executor.detached and executor.active():
        sweep.say_how_to_return()
    elif len(trials) > 1:
        write_own_report([trial.run for trial in trials], folder)
    states = {trial: trial.run.state() for trial in with_needs(trials)}
    if failed := [trial for trial, state in states.items() if state.status == "failed"]:
        causes = [f"{label(trial.varied) or trial.run}: {states[trial].error}" for trial in failed]
        raise RunError("\n  ".join([f"{len(failed)} of {len(states)} trials failed.", *causes]))
    cut_short = (continuation.has_work_left(trial.config, trial.run) for trial in states)
    if not executor.detached and (count := sum(cut_short)):
        raise RunError(f"{count} of {len(states)} trials were stopped. Repeat to continue them.")


def train_needs(trial: Trial, user_folders: Sequence[str]) -> None:
    if unmet := trial.unmet_needs():
        run_grid(unmet, LocalExecutor(LocalSettings()), user_folders)


def show_table(
    trials: Sequence[Trial], first: str | None = None, notes: Sequence[str] = ()
) -> None:
    """Prints the trials' main metrics and `first`. A trial's note replaces its status."""
    stored = own_records(trial.run for trial in trials)
    records = [r.declaring(t.config.main_metrics) for t, r in zip(trials, stored, strict=True)]
    keys = list(dict.fromkeys(key for trial in trials for key in trial.varied))
    metrics = tables.columns(records, [first] if first else [])
    lines = [
        {key: trial.varied.get(key) for key in keys} | tables.run_cells(record, metrics, note)
        for trial, record, note in zip(trials, records, notes or [""] * len(trials), strict=True)
    ]
    if lines:
        terminal.table(list(lines[0]), [list(line.values()) for line in lines])
    for warning in tables.warnings(records) + tables.mark_warnings(records):
        terminal.warn(warning)
