"""Long columns on disk. Ranks and workers share their pages, since only paths are pickled."""

import array
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from twinstep.errors import UsageError


@dataclass(frozen=True)
class MappedArray:
    """A .npy file."""

    path: Path

    @functools.cached_property
    def array(self) -> np.ndarray:
        try:
            return np.asarray(np.lib.format.open_memmap(self.path, mode="r"))
        except (OSError, ValueError) as error:
            raise UsageError(
                f"{self.path} is not a whole .npy file of numbers or text ({error}). "
                "Pickles are never loaded."
            ) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedArray, (self.path,)


@dataclass(frozen=True)
class Texts:
    content: MappedArray
    bounds: MappedArray

    def __len__(self) -> int:
        return len(self.bounds.array) - 1

    def __getitem__(self, row: int) -> str:
        start, end = self.bounds.array[row : row + 2]
        return self.content.array[start:end].tobytes().decode(errors="surrogateescape")


class TextsWriter:
    """Collects what `Texts` reads, without an object for each text."""

    def __init__(self) -> None:
        self._content, self._bounds = bytearray(), array.array("q", [0])

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, row: int) -> str:
        text = self._content[self._bounds[row] : self._bounds[row + 1]]
        return text.decode(errors="surrogateescape")

    def append(self, text: str) -> None:
        self._content += text.encode(errors="surrogateescape")
        self._bounds.append(len(self._content))

    def columns(self, name: str) -> dict[str, np.ndarray]:
        content = np.frombuffer(self._content, np.uint8)
        return {name: content, f"{name}_bounds": np.frombuffer(self._bounds, np.int64)}
