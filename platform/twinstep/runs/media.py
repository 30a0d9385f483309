"""Separates and saves the pictures among an evaluation's results."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image


def split_results(results: Mapping[str, Any]) -> tuple[dict[str, float], dict[str, np.ndarray]]:
    pictures = {name: value for name, value in results.items() if np.ndim(value)}
    return {name: value for name, value in results.items() if name not in pictures}, pictures


def save_picture(folder: Path, name: str, pixels: np.ndarray) -> Path:
    """Saves uint8 pixels of shape (height, width, 1 or 3) as `folder/name.png`.

    Makes the folder if need be, and returns the file's path. A `/` in the name becomes `_`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name.replace('/', '_')}.png"
    Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).save(path)
    return path
