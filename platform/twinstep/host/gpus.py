"""Finds NVIDIA GPUs without importing a framework."""

import os
import re
from pathlib import Path

_SLURM_LISTS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
_SLURM_COUNTS = ("SLURM_GPUS_ON_NODE", "SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK")


def _device_files() -> list[str]:
    """Returns the GPUs that this process may open. SLURM's cgroups forbid those of other tasks."""
    files = Path("/dev").glob("nvidia[0-9]*")
    return sorted(each.name for each in files if os.access(each, os.R_OK))


def installed_gpus() -> int:
    return len(_device_files())


def visible_gpus() -> list[str]:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [each for each in listed.split(",") if each]
    return [str(number) for number in range(installed_gpus())]


def gpu_view() -> str:
    """Returns a text that is equal for two processes on one machine if they see the same GPUs."""
    return f"{','.join(visible_gpus())} of {','.join(_device_files())}"


def gpu_request() -> str | None:
    """Returns the variable, as `NAME=value`, which shows that this SLURM job asked for GPUs."""
    for name in (*_SLURM_LISTS, *_SLURM_COUNTS):
        value = os.environ.get(name, "")
        # A list of 0 is one GPU, but a count of `0` or `a100:0` is none.
        if value and (name in _SLURM_LISTS or not re.fullmatch(r"(.*:)?0", value)):
            return f"{name}={value}"
    return None
