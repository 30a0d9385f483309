"""Reads stored codes, which `predict` or the original has made."""

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from twinstep import UsageError, terminal
from twinstep_zoo.archives import Stored
from twinstep_zoo.unitok.prediction.pictures import batch_size
from twinstep_zoo.unitok.settings import MOST_TOKENS, STRIDE, Settings, grid_of


@dataclass(frozen=True)
class Codes:
    """Describes a file of codes that has been checked."""

    path: Path
    settings: Settings
    sources: list[str]
    """Lists the files that were encoded. It is empty if the codes came without `paths`."""
    sizes: list[tuple[int, int]]
    """Holds the height and width of each picture, which its tokens may exceed."""

    @property
    def names(self) -> list[str]:
        return self.sources or [f"{self.path.stem}-{n}.png" for n in range(len(self.sizes))]

    def __iter__(self) -> Iterator[np.ndarray]:
        """Yields batches of shape (picture, codebook, row, column)."""
        with _opened(self.path) as archive:
            yield from _batches(archive, self.settings)


def read_codes(path: Path, settings: Settings) -> Codes:
    with _opened(path) as archive:
        grids = [each.shape[2:] for each in _batches(archive, settings) for _ in each]
        paths, sizes = (_column(archive, name, len(grids)) for name in ("paths", "sizes"))
        is_flat = "codes.npy" in archive.NameToInfo and len(Stored.of(archive, "codes").shape) == 3
    asked = settings.prediction.sides
    if is_flat and not asked:
        terminal.say(
            f"{path} is read as squares of {grids[0][0]} tokens a side. For another shape, add "
            "model.prediction.size=[HEIGHT,WIDTH], in pixels."
        )
    if asked or sizes is None:
        sizes = np.array([asked] * len(grids)) if asked else STRIDE * np.array(grids)
    fits = sizes.dtype.kind in "iu" and sizes.shape[1:] == (2,)
    if not fits or [grid_of(*each) for each in sizes.tolist()] != grids:
        raise UsageError(
            f"{'model.prediction.size' if asked else 'The array `sizes`'} does not fit the grids "
            f"of the codes in {path}, in which a token has {STRIDE} pixels a side. Leave it out."
        )
    sources = [] if paths is None else [str(each) for each in paths]
    return Codes(path, settings, sources, [(height, width) for height, width in sizes.tolist()])


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except FileNotFoundError:
        raise UsageError(f"{path} does not exist.") from None
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(f"{path} is not an .npz file with the array `codes`: {error}") from None


def _column(archive: zipfile.ZipFile, name: str, count: int) -> np.ndarray | None:
    """Returns the array `name`, if there is one with a row for each picture."""
    if f"{name}.npy" not in archive.NameToInfo:
        return None
    stored = Stored.of(archive, name)
    return stored.whole() if stored.shape[:1] == (count,) else None


def _batches(archive: zipfile.ZipFile, settings: Settings) -> Iterator[np.ndarray]:
    for codes in _unchecked(archive, settings):
        if codes.min() < 0 or codes.max() >= settings.codes:
            raise UsageError(
                f"{archive.filename} has codes from {codes.min()} to {codes.max()}, and this "
                f"model's run from 0 to {settings.codes - 1}."
            )
        yield codes.astype(np.int32)


def _unchecked(archive: zipfile.ZipFile, settings: Settings) -> Iterator[np.ndarray]:
    members = archive.NameToInfo
    if "codes.npy" in members or "codes_0.npy" not in members:
        stored = Stored.of(archive, "codes")
        grid = _grid(stored, stored.shape, settings)
        for part in stored.parts(batch_size(grid)):
            yield part.reshape(*part.shape[:2], *grid)
        return
    count = sum(name.startswith("codes_") for name in members)
    for stored in (Stored.of(archive, f"codes_{number}") for number in range(count)):
        grid = _grid(stored, (1, *stored.shape), settings)
        yield stored.whole().reshape(1, -1, *grid)


def _grid(stored: Stored, shape: tuple[int, ...], settings: Settings) -> tuple[int, ...]:
    """Checks the codes' type and shape, and returns their rows and columns."""
    found = f"{stored.archive.filename} has {stored.dtype} codes of shape {shape}"
    if stored.dtype.kind not in "iu" or len(shape) not in (3, 4) or shape[1] != settings.codebooks:
        raise UsageError(
            f"{found}. This model takes integers of shape (pictures, {settings.codebooks}, rows, "
            f"columns) or (pictures, {settings.codebooks}, tokens)."
        )
    if min(shape) < 1 or (tokens := math.prod(shape[2:])) > MOST_TOKENS:
        raise UsageError(
            f"{found}, but only 1 to {MOST_TOKENS} tokens fit in a picture, and there must be at "
            "least one picture."
        )
    if len(shape) == 4:
        return shape[2:]
    sides = settings.prediction.sides
    grid = grid_of(*sides) if sides else (math.isqrt(tokens),) * 2
    if math.prod(grid) != tokens:
        raise UsageError(
            f"{found}, and {tokens} tokens do not fill a grid of {grid[0]}×{grid[1]}. Give the "
            "pictures' size in pixels, as model.prediction.size=[HEIGHT,WIDTH]."
        )
    return grid
