"""Tensors that are read only when, and only as far as, they are needed.

Initial values, exports and both backends' checkpoints all look like this, so a backend has one
way to load state, and no process holds more than one whole tensor at a time.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from twinstep.errors import UsageError, listing

Shape = tuple[int, ...]
Slices = tuple[slice, ...]


@dataclass(frozen=True)
class Lazy:
    shape: Shape
    load: Callable[[Slices], np.ndarray]
    """Takes a slice with explicit bounds for each axis."""

    def read(self, index: Sequence[slice] = ()) -> np.ndarray:
        """A fresh, contiguous copy of a block, or of the whole."""
        whole = (*index, *[slice(None)] * (len(self.shape) - len(index)))
        bounded = (slice(*each.indices(n)[:2]) for each, n in zip(whole, self.shape, strict=True))
        return np.array(self.load(tuple(bounded)), order="C")

    def transposed(self, axes: Sequence[int]) -> "Lazy":
        def load(index: Slices) -> np.ndarray:
            return self.load(tuple(index[axis] for axis in np.argsort(axes))).transpose(axes)

        return Lazy(tuple(self.shape[axis] for axis in axes), load)

    @classmethod
    def of(cls, array: np.ndarray) -> "Lazy":
        return cls(array.shape, array.__getitem__)


Tensors = dict[str, Lazy]


def strip_prefix(prefix: str, tensors: Mapping[str, Lazy]) -> Tensors:
    """The tensors whose names start with `prefix/`, without it."""
    start = f"{prefix}/"
    return {name[len(start) :]: each for name, each in tensors.items() if name.startswith(start)}


def with_prefix(prefix: str, tensors: Mapping[str, Lazy]) -> Tensors:
    return {f"{prefix}/{name}": each for name, each in tensors.items()}


def require_fit(tensors: Mapping[str, Lazy], shapes: Mapping[str, Shape], subject: str) -> None:
    """Refuses names that only one side has, and shapes that differ."""
    found = {name: each.shape for name, each in tensors.items()}
    if unfit := sorted({name for name, _ in found.items() ^ shapes.items()}):
        raise UsageError(f"{subject} do not fit the model: {listing(unfit)}.")
