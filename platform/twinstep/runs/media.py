"""Separates and saves the pictures and texts among an evaluation's results."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from twinstep import terminal

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def is_medium(result: Any) -> bool:
    return isinstance(result, str) or bool(np.ndim(result))


def split_results(results: Mapping[str, Any]) -> tuple[dict[str, float], dict[str, Any]]:
    media = {name: value for name, value in results.items() if is_medium(value)}
    return {name: value for name, value in results.items() if name not in media}, media


def save_medium(folder: Path, name: str, medium: np.ndarray | str) -> Path:
    if not isinstance(medium, str):
        return save_picture(folder, name, medium)
    (path := _path(folder, name, ".txt")).write_text(medium + "\n", "utf-8")
    return path


def show_texts(media: Mapping[str, Any]) -> None:
    for name, text in media.items():
        if isinstance(text, str):
            # A model may write anything, and the terminal would obey its control characters.
            lines = filter(None, _CONTROL.sub("\N{REPLACEMENT CHARACTER}", text).split("\n"))
            terminal.say("\n  ".join([name, *lines]))


def save_picture(folder: Path, name: str, pixels: np.ndarray) -> Path:
    """Saves uint8 pixels of shape (height, width, 1 or 3) as `folder/name.png`.

    Makes the folder if need be, and returns the file's path. A `/` in the name becomes `_`.
    """
    path = _path(folder, name, ".png")
    Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).save(path)
    return path


def _path(folder: Path, name: str, suffix: str) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder / (name.replace("/", "_") + suffix)
