"""Tensors that are read only when, and only as far as, they are needed.

Initial values, exports and both backends' checkpoints all look like this, so a backend has one
way to load state, and no process holds more than one whole tensor at a time.
"""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from twinstep.errors import UsageError, listing

Shape = tuple[int, ...]
Index = tuple[slice, ...]

_DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "F16": "<f2", "F32": "<f4", "F64": "<f8"} | {
    f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)
}


@dataclass(frozen=True)
class Lazy:
    shape: Shape
    load: Callable[[Index], np.ndarray]
    """Takes a slice with explicit bounds for each axis."""

    def read(self, index: Sequence[slice] = ()) -> np.ndarray:
        """A fresh, contiguous copy of a block, or of the whole."""
        whole = (*index, *[slice(None)] * (len(self.shape) - len(index)))
        bounded = (slice(*each.indices(n)[:2]) for each, n in zip(whole, self.shape, strict=True))
        return np.array(self.load(tuple(bounded)), order="C")

    def transposed(self, axes: Sequence[int]) -> "Lazy":
        def load(index: Index) -> np.ndarray:
            return self.load(tuple(index[axis] for axis in np.argsort(axes))).transpose(axes)

        return Lazy(tuple(self.shape[axis] for axis in axes), load)

    @classmethod
    def of(cls, array: np.ndarray) -> "Lazy":
        return cls(array.shape, array.__getitem__)


Tensors = dict[str, Lazy]


def under(prefix: str, tensors: Mapping[str, Lazy]) -> Tensors:
    """The tensors whose names start with `prefix/`, without it."""
    start = f"{prefix}/"
    return {name[len(start) :]: each for name, each in tensors.items() if name.startswith(start)}


def filed(prefix: str, tensors: Mapping[str, Lazy]) -> Tensors:
    return {f"{prefix}/{name}": each for name, each in tensors.items()}


def require_fit(tensors: Mapping[str, Lazy], shapes: Mapping[str, Shape], subject: str) -> None:
    """Refuses names that only one side has, and shapes that differ."""
    found = {name: each.shape for name, each in tensors.items()}
    if unfit := sorted({name for name, _ in found.items() ^ shapes.items()}):
        raise UsageError(f"{subject} do not fit the model: {listing(unfit)}.")


def open_safetensors(path: Path) -> tuple[Tensors, dict[str, str]]:
    """A file's tensors and its metadata.

    The library checks the file, but does not read it: it parses the whole header each time that
    it opens one, and pages of a file that it keeps open count as this process's memory.
    """
    try:
        with safe_open(path, framework="numpy") as checked, path.open("rb") as file:
            names, metadata = checked.keys(), checked.metadata() or {}
            header, start = (
                json.loads(file.read(int.from_bytes(file.read(8), "little"))),
                file.tell(),
            )
    except (SafetensorError, OSError) as error:
        raise UsageError(f"{path} is not a readable safetensors file: {error}") from None
    read = functools.partial(_read_block, path, start)
    tensors = {
        n: Lazy(tuple(header[n]["shape"]), functools.partial(read, header[n])) for n in names
    }
    return tensors, metadata


def _read_block(path: Path, start: int, entry: dict[str, Any], index: Index) -> np.ndarray:
    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)

    if entry["dtype"] not in _DTYPES:
        raise UsageError(f"{path} has tensors of type {entry['dtype']}, which cannot be read.")
    dtype, shape = np.dtype(_DTYPES[entry["dtype"]]), tuple(entry["shape"])
    if 0 in shape:
        return np.empty(shape, dtype)[index]
    return np.asarray(np.memmap(path, dtype, "r", start + entry["data_offsets"][0], shape)[index])
