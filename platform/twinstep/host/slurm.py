"""Calls SLURM's commands."""

import functools
import os
import shutil
import subprocess
from collections.abc import Collection

from twinstep.errors import RunError


def _call(*command: str) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(f"{command[0]} failed: {error}") from None
    if result.returncode:
        raise RunError(f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout


def queued_jobs(everyones: bool = False) -> dict[str, str]:
    """Returns the state of each waiting or running job. It needs no accounting database."""
    if not shutil.which("squeue"):
        return {}
    whose = [] if everyones else ["--me"]
    lines = _call("squeue", "--noheader", "--array", "--all", *whose, "--format=%i %T")
    return dict(line.split()[:2] for line in lines.splitlines() if line.strip())


def cancel(jobs: Collection[str]) -> None:
    if jobs:
        _call("scancel", *jobs)


def restart_count() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def this_job() -> str:
    # The last task of an array has the array's own id, which would stand for every task.
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array else os.environ["SLURM_JOB_ID"]


def requeue_this_job() -> None:
    _call("scontrol", "requeue", this_job())


@functools.cache
def has_gpus() -> bool:
    return "gpu" in _call("sinfo", "--noheader", "--all", "--format=%G")
