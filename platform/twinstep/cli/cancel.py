"""Implements `twinstep cancel RUN_OR_SWEEP…`.

Running trials save and stop, and waiting ones never start.
"""

import argparse
import contextlib
import os
import signal
import socket
from collections.abc import Sequence
from pathlib import Path

from twinstep import terminal
from twinstep.errors import UsageError
from twinstep.host import slurm
from twinstep.runs import lifecycle
from twinstep.runs.folder import SWEEP_FILE, RunFolder, runs_of_sweep
from twinstep.runs.lock import live_owner


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("twinstep cancel", description="Stops runs or sweeps.")
    parser.add_argument("folders", metavar="RUN_OR_SWEEP", type=Path, nargs="+")
    folders = parser.parse_args(arguments).folders
    runs = [run for folder in folders for run in _runs_in(folder)]
    # Launchers are stopped first, so that they start nothing in place of what is cancelled.
    for folder in folders:
        if (folder / SWEEP_FILE).exists():
            _stop_owner(folder)
    states = {run: run.state() for run in runs}
    jobs = [state.job for state in states.values() if state.job]
    queue = slurm.queued_jobs() if jobs else {}
    slurm.cancel([job for job in jobs if job in queue])
    for run, state in states.items():
        running = queue.get(state.job or "") == "RUNNING" and state.status == "running"
        if running or (state.job not in queue and _stop_owner(run.path)):
            terminal.say(f"Told {run} to save and stop.")
        elif run.state().active:
            lifecycle.stop(run)
            terminal.say(f"Cancelled {run}")
        else:
            terminal.say(f"{run} is {run.state().status}.")
    return 0


def _runs_in(folder: Path) -> list[RunFolder]:
    if (folder / SWEEP_FILE).exists():
        return [run for run in runs_of_sweep(folder) if run.exists()]
    if not RunFolder(folder).exists():
        raise UsageError(f"{terminal.pasteable(folder)} is neither a run nor a sweep.")
    return [RunFolder(folder)]


def _stop_owner(folder: Path) -> bool:
    if not (owner := live_owner(folder)) or "pid" not in owner:
        return False
    if owner["host"] != socket.gethostname():
        terminal.warn(
            f"{terminal.pasteable(folder)} is held by process {owner['pid']} on {owner['host']}, "
            "which only a cancel on that machine can reach."
        )
        return False
    with contextlib.suppress(ProcessLookupError):
        os.kill(owner["pid"], signal.SIGTERM)
    return True
