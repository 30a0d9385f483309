"""Finds out whether a run is still alive. One that was killed could not say so in its summary."""

import contextlib
import functools
import shutil
from pathlib import Path
from typing import Any

from twinstep import terminal
from twinstep.errors import RunError, UsageError
from twinstep.host import slurm
from twinstep.runs.folder import SWEEPS, RunFolder, runs_of_sweep
from twinstep.runs.lock import seems_held
from twinstep.runs.state import RunState


class Watch:
    """Asks SLURM once, and looks at each root's sweeps once."""

    def __init__(self) -> None:
        self._awaited = functools.cache(_awaited_by_sweeps)

    def alive(self, run: RunFolder, state: RunState, settings: dict[str, Any]) -> bool:
        if seems_held(run.path):
            return True
        waiting = state.status == "queued"
        if job := state.job:
            # A waiting job holds no lock, so away from its cluster the summary must be believed.
            return waiting if self._jobs is None else job in self._jobs
        return waiting and self.awaited(run, settings)

    def awaited(self, run: RunFolder, settings: dict[str, Any]) -> bool:
        """Says whether a run belongs to a sweep whose command is still going."""
        return run.path.resolve() in self._awaited(settings.get("run.root", "runs"))

    @functools.cached_property
    def _jobs(self) -> dict[str, str] | None:
        try:
            return slurm.queued_jobs(everyones=True) if shutil.which("squeue") else None
        except RunError as error:
            terminal.warn(f"{error} Queued runs are shown as their summaries have them.")
            return None


def _awaited_by_sweeps(root: str) -> set[Path]:
    awaited: set[Path] = set()
    for sweep in filter(seems_held, Path(root, SWEEPS).glob("*")):
        with contextlib.suppress(UsageError):
            awaited.update(run.path.resolve() for run in runs_of_sweep(sweep))
    return awaited
