"""Defines tensors that are read only when, and only as far as, they are needed.

Initial values, exports and both backends' checkpoints all look like this, so a backend has one
way to load state, and no process holds more than one whole tensor at a time.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from twinstep.errors import RunError, UsageError, listing

Shape = tuple[int, ...]
"""Gives the size of each axis of a tensor."""
Slices = tuple[slice, ...]
"""Selects a block of a tensor, with one slice for each axis."""


@dataclass(frozen=True)
class Lazy:
    """Stands for a tensor whose shape is known, and whose values are read on demand."""

    shape: Shape
    """Holds the shape of the whole tensor."""
    load: Callable[[Slices], np.ndarray]
    """Returns a block of the tensor, given a slice with explicit bounds for each axis."""

    def read(self, index: Sequence[slice] = ()) -> np.ndarray:
        """Returns a fresh, contiguous copy of the block at `index`, or by default of the whole."""
        whole = (*index, *[slice(None)] * (len(self.shape) - len(index)))
        bounded = (slice(*each.indices(n)[:2]) for each, n in zip(whole, self.shape, strict=True))
        return np.array(self.load(tuple(bounded)), order="C")

    def transposed(self, axes: Sequence[int]) -> "Lazy":
        """Returns the tensor with its axes permuted as by `np.transpose`, without reading it."""

        def load(index: Slices) -> np.ndarray:
            return self.load(tuple(index[axis] for axis in np.argsort(axes))).transpose(axes)

        return Lazy(tuple(self.shape[axis] for axis in axes), load)

    @classmethod
    def of(cls, array: np.ndarray) -> "Lazy":
        """Wraps an array that is already in memory, without copying it."""
        return cls(array.shape, array.__getitem__)


Tensors = dict[str, Lazy]
"""Holds lazy tensors by name."""


def strip_prefix(prefix: str, tensors: Mapping[str, Lazy]) -> Tensors:
    """Returns the tensors whose names start with `prefix/`, with that removed from the names."""
    start = f"{prefix}/"
    return {name[len(start) :]: each for name, each in tensors.items() if name.startswith(start)}


def with_prefix(prefix: str, tensors: Mapping[str, Lazy]) -> Tensors:
    return {f"{prefix}/{name}": each for name, each in tensors.items()}


def require_fit(tensors: Mapping[str, Lazy], shapes: Mapping[str, Shape], subject: str) -> None:
    """Raises `UsageError` unless `tensors` has exactly the names and shapes in `shapes`.

    The message begins with `subject`, which is a plural such as "The pretrained weights".
    """
    if unfit := _unfit(tensors, shapes):
        raise UsageError(f"{subject} do not fit the model: {listing(unfit)}.")


def require_written(tensors: Mapping[str, Lazy], shapes: Mapping[str, Shape]) -> None:
    """Raises `RunError` unless what was read back from new files is what should be in them."""
    if unfit := _unfit(tensors, shapes):
        raise RunError(f"the files that were written lack or misshape {listing(unfit)}")


def _unfit(tensors: Mapping[str, Lazy], shapes: Mapping[str, Shape]) -> list[str]:
    found = {name: each.shape for name, each in tensors.items()}
    return sorted({name for name, _ in found.items() ^ shapes.items()})
