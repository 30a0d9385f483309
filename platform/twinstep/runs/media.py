"""Pictures among an evaluation's results."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image


def split_results(results: Mapping[str, Any]) -> tuple[dict[str, float], dict[str, np.ndarray]]:
    pictures = {name: value for name, value in results.items() if np.ndim(value)}
    return {name: value for name, value in results.items() if name not in pictures}, pictures


def save_picture(folder: Path, name: str, pixels: np.ndarray) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name.replace('/', '_')}.png"
    Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).save(path)
    return path
