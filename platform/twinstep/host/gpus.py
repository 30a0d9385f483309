"""Finds NVIDIA GPUs without importing a framework."""

import os
from pathlib import Path


def installed_gpus() -> int:
    return len(list(Path("/dev").glob("nvidia[0-9]*")))


def visible_gpus() -> list[str]:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [each for each in listed.split(",") if each]
    return [str(number) for number in range(installed_gpus())]
