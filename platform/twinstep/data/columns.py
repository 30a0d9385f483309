"""Maps long columns from disk. Only paths are pickled, so ranks and workers share the memory."""

import array
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from twinstep.errors import UsageError


@dataclass(frozen=True)
class MappedArray:
    """Refers to a .npy file, which is memory-mapped on first use and pickled as its path."""

    path: Path
    """Names the .npy file."""

    @functools.cached_property
    def array(self) -> np.ndarray:
        """Returns the read-only array. A damaged file or a pickled one raises `UsageError`."""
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
    """Reads a column of strings from disk, with `len(texts)` and `texts[row]`.

    `TextsWriter` builds the column, and `Index.texts` opens it.
    """

    content: MappedArray
    """Holds the UTF-8 bytes of all strings, end to end."""
    bounds: MappedArray
    """Holds the offset of each string in `content`, followed by the end of the last one."""

    def __len__(self) -> int:
        return len(self.bounds.array) - 1

    def __getitem__(self, row: int) -> str:
        start, end = self.bounds.array[row : row + 2]
        return self.content.array[start:end].tobytes().decode(errors="surrogateescape")


class TextsWriter:
    """Collects the strings of a `Texts` column, without keeping a Python object for each.

    `len(writer)` and `writer[row]` read back what has been added.
    """

    def __init__(self) -> None:
        self._content, self._bounds = bytearray(), array.array("q", [0])

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, row: int) -> str:
        text = self._content[self._bounds[row] : self._bounds[row + 1]]
        return text.decode(errors="surrogateescape")

    def append(self, text: str) -> None:
        """Adds a string as the next row."""
        self._content += text.encode(errors="surrogateescape")
        self._bounds.append(len(self._content))

    def columns(self, name: str) -> dict[str, np.ndarray]:
        """Returns the two arrays to store in an index, from which `Index.texts(name)` reads."""
        content = np.frombuffer(self._content, np.uint8)
        return {name: content, f"{name}_bounds": np.frombuffer(self._bounds, np.int64)}
