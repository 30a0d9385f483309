"""Defines what a sweep needs from the place where its trials run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from twinstep.jobs.trials import Trial
from twinstep.runs.folder import RunFolder


class Executor(Protocol):
    at_once: int
    """Sets how many trials a search runs at once, unless `hydra.sweeper.n_jobs` is given."""
    detached: bool
    """Says whether the command returns as soon as the trials are submitted."""

    @property
    def poll_seconds(self) -> float: ...

    def check(self, trials: Sequence[Trial], folder: Path) -> None:
        """Raises `UsageError` if a trial cannot run here."""

    def submit(self, trials: Sequence[Trial], folder: Path, import_path: list[str]) -> None:
        """Takes queued trials, each after those that it needs."""

    def follow(self, trial: Trial) -> bool:
        """Says whether the trial is already queued or running. If so, it now counts as active."""

    def active(self) -> set[RunFolder]:
        """Returns the trials that have yet to end, and marks any that has died as failed."""

    def stop(self, run: RunFolder) -> None:
        """Asks a trial to save and stop."""

    def interrupt(self, number: int) -> bool:
        """Reacts to a signal to the launcher, and returns whether to wait for the trials to end."""
