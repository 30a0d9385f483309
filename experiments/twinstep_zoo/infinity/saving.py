"""Saves the picture that `predict` writes."""

from pathlib import Path

import numpy as np
from PIL import Image

from twinstep import UsageError, terminal
from twinstep.errors import listing

_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")


def check_suffix(output: Path) -> None:
    if output.suffix.lower() not in _SUFFIXES:
        raise UsageError(f"-o {output.name} should end in one of: {listing(_SUFFIXES)}.")


def save(pixels: np.ndarray, output: Path) -> None:
    Image.fromarray(pixels).save(output)
    terminal.say(f"Wrote {terminal.pasteable(output)}")
