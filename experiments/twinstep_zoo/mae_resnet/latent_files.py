"""Reads and writes the original's `.pt` files, each with a picture's latent and its mirror's."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from twinstep import Batch, Draws, UsageError, files
from twinstep.images import Damaged
from twinstep_zoo.torch_arrays import read_arrays

SUFFIX = ".pt"
RECORD = Path(".twinstep", "cache.json")
"""Names the file in which a cache that was written here says how its latents were made."""
SKIP_ADVICE = "Repair or remove it, or add dataset.skip_damaged=true to skip and count such files."
_KEYS = ("moments", "moments_flip")


def one_of_each(pairs: np.ndarray, draws: Draws) -> np.ndarray:
    """Picks each picture's latent or, at random and only in training, its mirror's."""
    mirrored = draws.integers("mirror", 2) * (draws.stream == "train")
    return pairs[np.arange(len(pairs)), mirrored]


def read_pair(path: Path, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Returns both latents, of shape (2, height, width, channels), or raises `Damaged`."""
    arrays = read_arrays(path)
    if missing := [key for key in _KEYS if key not in arrays]:
        raise Damaged(f"has no array {' or '.join(missing)}")
    shape = shape or arrays[_KEYS[0]].shape
    for key in _KEYS:
        if (found := arrays[key].shape) != shape or len(found) != 3:
            wanted = shape if len(shape) == 3 else "(height, width, channels)"
            raise Damaged(f"has {key} of shape {found}, and not {wanted}")
    pair = np.stack([arrays[key] for key in _KEYS], dtype=np.float32)
    if not np.isfinite(pair).all():
        raise Damaged("has values that are not finite")
    return pair


def write_pair(path: Path, pair: np.ndarray, scratch: Path) -> None:
    """Writes a file atomically. It is made in `scratch`, where no reader of the cache looks."""
    import torch

    path.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(path, scratch) as partial, partial.open("wb") as file:
        torch.save({k: torch.tensor(each) for k, each in zip(_KEYS, pair, strict=True)}, file)


class Names(Protocol):
    def __getitem__(self, row: int, /) -> str: ...


@dataclass(frozen=True, kw_only=True)
class LatentFiles:
    """Reads one split of a cache, as the columns `latent` and `label`."""

    folder: Path
    names: Names
    """Gives the path of each row's file from `folder`."""
    labels: np.ndarray
    shape: tuple[int, ...]
    skip_damaged: bool

    def __len__(self) -> int:
        return len(self.labels)

    def has(self, row: int) -> bool:
        return os.path.exists(f"{self.folder}/{self.names[row]}")  # noqa: PTH110 (Path is slow.)

    def read(self, indices: np.ndarray, draws: Draws) -> Batch:
        pairs = np.zeros((len(indices), 2, *self.shape), np.float32)
        damaged = np.zeros(len(indices), bool)
        for at, row in enumerate(indices.tolist()):
            path = self.folder / self.names[row]
            try:
                pairs[at] = read_pair(path, self.shape)
            except Damaged as error:
                if not self.skip_damaged:
                    raise UsageError(f"{path} {error}. {SKIP_ADVICE}") from None
                damaged[at] = True
        batch = {"latent": one_of_each(pairs, draws), "label": self.labels[indices]}
        if self.skip_damaged:
            batch |= {"weight": (~damaged).astype(np.float32), "damaged": damaged}
        return batch
