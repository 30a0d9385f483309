"""Finds a user's pictures, and preprocesses them as a run did its held-out data."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from twinstep import terminal
from twinstep.contracts.data import Facts
from twinstep.data.images.decoding import SUFFIXES, Damaged, is_image, read_bytes, stored_levels
from twinstep.data.images.files import why_unread
from twinstep.data.images.levels import are_dark
from twinstep.data.images.transforms import Preprocessing
from twinstep.data.skipped import Skipped
from twinstep.data.tree import walk
from twinstep.errors import UsageError, listing


def find_images(inputs: Sequence[str]) -> list[Path]:
    """Expands paths into picture files.

    A file is kept as given, and a folder is replaced by all pictures under it, sorted. A missing
    path or a folder without pictures raises `UsageError`.
    """
    found = []
    for path in (Path(each).expanduser() for each in inputs):
        if not path.exists():
            raise UsageError(f"{path} does not exist.")
        found += _under(path) if path.is_dir() else [path]
    return found


def _under(folder: Path) -> list[Path]:
    names = [prefix + name for prefix, listing in walk(folder) for name in listing.files]
    skipped = Skipped()
    for name in (each for each in names if not is_image(each)):
        skipped.add(why_unread(name), name)
    skipped.report(folder)
    if not (found := sorted(folder / name for name in names if is_image(name))):
        raise UsageError(f"{folder} holds no pictures ({', '.join(SUFFIXES)}).")
    return found


def read_for_prediction(paths: Sequence[Path], facts: Facts) -> np.ndarray:
    """Reads pictures into a uint8 array of shape (n, height, width, channels).

    Each is resized and centre-cropped as in evaluation, according to the run's `facts`. A picture
    that cannot be read raises `UsageError`.
    """
    target = Preprocessing.from_facts(facts)
    if target.channels not in (1, 3):
        raise UsageError(f"The model takes {target.channels} channels, but pictures have 1 or 3.")
    images = np.empty((len(paths), *target.shape), np.uint8)
    dark = []
    for row, path in enumerate(paths):
        try:
            image = target.decode(content := read_bytes(path))
            levels = stored_levels(content, target.max_pixels)
        except Damaged as error:
            raise UsageError(f"{path} {error}.") from None
        images[row] = target.pixels(target.centre_crop(image))
        if levels and are_dark([levels], target.pixel_range):
            dark.append(path)
    if dark:
        terminal.warn(
            f"On the scale that the model was trained with, these are nearly black: "
            f"{listing(dark, 4)}. They use few of their bits."
        )
    return images
