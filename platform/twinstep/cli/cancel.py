"""`twinstep cancel RUN_OR_SWEEP…`: trials save and stop, and waiting ones never start."""

import argparse
import contextlib
import os
import signal
import socket
from collections.abc import Sequence
from pathlib import Path

from twinstep import terminal
from twinstep.errors import UsageError
from twinstep.launch import slurm
from twinstep.runs.folder import SWEEP_FILE, RunFolder, runs_of_sweep
from twinstep.runs.lock import live_owner


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("twinstep cancel", description="Stops runs or sweeps.")
    parser.add_argument("folders", metavar="RUN_OR_SWEEP", type=Path, nargs="+")
    folders = parser.parse_args(arguments).folders
    runs = [run for folder in folders for run in _runs_in(folder)]
    # Launchers first, so that they start nothing in place of what is cancelled.
    for folder in folders:
        if (folder / SWEEP_FILE).exists():
            _stop_owner(folder)
    summaries = {run: run.summary() for run in runs}
    queue = slurm.queued_jobs() if any(each["job"] for each in summaries.values()) else {}
    slurm.cancel([each["job"] for each in summaries.values() if each["job"] in queue])
    for run, summary in summaries.items():
        running = queue.get(summary["job"]) == "RUNNING" and summary["status"] == "running"
        if running or (summary["job"] not in queue and _stop_owner(run.path)):
            terminal.say(f"Told {run} to save and stop.")
        elif run.summary()["status"] in ("queued", "running"):
            run.update(status="stopped")
            terminal.say(f"Cancelled {run}")
        else:
            terminal.say(f"{run} is {run.summary()['status']}.")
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
