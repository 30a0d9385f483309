"""The one sweep driver: it checks trials, submits those with work left, waits and reports."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from twinstep import terminal
from twinstep.errors import RunError, UsageError
from twinstep.launch.signals import Signals
from twinstep.report.page import write_own_report
from twinstep.results.comparison import headline
from twinstep.runs import admission, files, identity, provenance
from twinstep.runs.folder import SWEEP_FILE, SWEEPS, RunFolder
from twinstep.runs.lock import Lock
from twinstep.sweeps.executor import Executor
from twinstep.sweeps.local import LocalExecutor, LocalSettings
from twinstep.sweeps.snapshot import snapshot
from twinstep.sweeps.trials import Trial, label, with_needs


class Sweep:
    def __init__(self, folder: Path, executor: Executor, user_folders: Sequence[str]) -> None:
        self.folder, self.executor, self._user_folders = folder, executor, user_folders
        self._runs: dict[str, dict[str, str]] = {}
        self._import_path: list[str] | None = None
        self._signals = Signals()

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        admission.make_folder(self.folder)
        with Lock(self.folder), self._signals:
            if (self.folder / SWEEP_FILE).exists():
                self._runs = files.read_versioned(self.folder / SWEEP_FILE)["runs"]
            yield

    def submit(self, trials: Sequence[Trial]) -> None:
        everything = with_needs(trials)
        self.executor.check(everything, self.folder)
        idle = [trial for trial in everything if not self.executor.follow(trial)]
        due = [trial for trial in idle if admission.review(trial.config, trial.run)]
        if len(due) < len(everything):
            done, busy = len(idle) - len(due), len(everything) - len(idle)
            terminal.say(f"{done} done, {busy} already queued or running, {len(due)} to submit.")
        self._runs |= {str(trial.run.path): trial.varied for trial in everything}
        record = {"format_version": files.FORMAT_VERSION, "runs": self._runs}
        files.write_json(self.folder / SWEEP_FILE, record)
        if due and not self._import_path:
            self._import_path = snapshot(self.folder / "code", self._user_folders)
        made = [admission.make_folder(trial.run.path) for trial in due]
        admitted = [self._admit(trial) for trial in due]
        try:
            self.executor.submit(due, self.folder, self._import_path or [])
        except UsageError:
            for each, folders in reversed(list(zip(admitted, made, strict=True))):
                if not each.run.summary()["job"]:
                    each.undo()
                    admission.remove_if_empty(folders)
            raise

    def _admit(self, trial: Trial) -> admission.Admission:
        group = self.folder.name if trial.varied else None
        with Lock(trial.run.path):
            return admission.admit(trial.config, trial.run, trial.command, group)

    def wait(self, until: Callable[[set[RunFolder]], bool] = lambda active: not active) -> None:
        """Calls `until` with the active trials, now and then. A signal ends the command."""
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
            "The jobs go on without this command. Repeat it to see how they stand, or end them: "
            f"twinstep cancel {terminal.pasteable(self.folder)}"
        )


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
    summaries = {trial: trial.run.summary() for trial in with_needs(trials)}
    if failed := [trial for trial, summary in summaries.items() if summary["status"] == "failed"]:
        causes = [
            f"{label(trial.varied) or trial.run}: {summaries[trial]['error']}" for trial in failed
        ]
        raise RunError("\n  ".join([f"{len(failed)} of {len(summaries)} trials failed.", *causes]))
    cut_short = (admission.review(trial.config, trial.run) for trial in summaries)
    if not executor.detached and (count := sum(cut_short)):
        raise RunError(f"{count} of {len(summaries)} trials were stopped. Repeat to continue them.")


def train_needs(trial: Trial, user_folders: Sequence[str]) -> None:
    if unmet := trial.unmet_needs():
        run_grid(unmet, LocalExecutor(LocalSettings()), user_folders)


def show_table(
    trials: Sequence[Trial], first: str | None = None, notes: Sequence[str] = ()
) -> None:
    summaries = [trial.run.summary() for trial in trials]
    keys = list(dict.fromkeys(key for trial in trials for key in trial.varied))
    metrics = headline(list(dict.fromkeys(n for each in summaries for n in each["metrics"])), first)
    rows, marked = [], False
    for number, (trial, summary) in enumerate(zip(trials, summaries, strict=True)):
        changed = summary["changed_source"] or provenance.changed_source(trial.run, summary)
        marked |= bool(changed)
        status = (notes[number] if any(notes) and notes[number] else summary["status"]) + (
            "*" if changed else ""
        )
        values = map(summary["metrics"].get, metrics)
        rows.append([*map(trial.varied.get, keys), status, summary["step"], *values, trial.run])
    terminal.table([*keys, "status", "step", *metrics, "folder"], rows)
    if marked:
        terminal.warn("* The code has changed during or since this run.")
