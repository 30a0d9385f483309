"""Where trials run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from twinstep.jobs.trials import Trial
from twinstep.runs.folder import RunFolder


class Executor(Protocol):
    at_once: int
    """How many trials a search keeps going, unless it is told."""
    detached: bool
    """Whether to return as soon as the trials are submitted."""

    @property
    def poll_seconds(self) -> float: ...

    def check(self, trials: Sequence[Trial], folder: Path) -> None:
        """Raises `UsageError` if a trial cannot run here."""

    def submit(self, trials: Sequence[Trial], folder: Path, import_path: list[str]) -> None:
        """Takes queued trials, each after those that it needs."""

    def follow(self, trial: Trial) -> bool:
        """Whether the trial is already queued or running. If so, it counts as active."""

    def active(self) -> set[RunFolder]:
        """The trials that have yet to end. One that has died is marked as failed."""

    def stop(self, run: RunFolder) -> None:
        """Asks a trial to save and stop."""

    def interrupt(self, number: int) -> bool:
        """The launcher got a signal. Returns whether to wait for the trials to end."""
