"""Calls SLURM's commands."""

import functools
import math
import os
import re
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


def this_start() -> str | None:
    """Tells this start of a job from its earlier and later ones. Outside a job it is None."""
    return f"{this_job()}#{restart_count()}" if "SLURM_JOB_ID" in os.environ else None


def seconds_left() -> float:
    """Asks how long this job has until its time limit, which may have been changed."""
    text = _call("squeue", "--noheader", "--all", f"--jobs={this_job()}", "--format=%L")
    if not (parts := re.findall(r"\d+", text)[::-1]):
        return 0 if "INVALID" in text else math.inf  # INVALID stands for a negative time.
    return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))


def requeue_this_job() -> None:
    _call("scontrol", "requeue", this_job())


@functools.cache
def has_gpus() -> bool:
    return "gpu" in _call("sinfo", "--noheader", "--all", "--format=%G")
