"""Writes and reads .npz files a few rows at a time, which NumPy itself cannot do."""

import contextlib
import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from twinstep.files import sync

_MOST_BYTES_AT_ONCE = 4 * 2**30


class Writer:
    """Adds arrays to an archive, either whole or by rows, which wait in `scratch` until the end."""

    def __init__(self, archive: zipfile.ZipFile, scratch: Path) -> None:
        self._archive, self._scratch = archive, scratch
        self._growing: dict[str, tuple[np.ndarray, int]] = {}

    def put(self, name: str, array: np.ndarray) -> None:
        with self._member(name) as member:
            npy.write_array(member, array, allow_pickle=False)

    def extend(self, name: str, rows: np.ndarray) -> None:
        """Appends rows, which must have the type and the shape of the earlier ones."""
        like, count = self._growing.get(name, (rows[:0].copy(), 0))
        assert (rows.dtype, rows.shape[1:]) == (like.dtype, like.shape[1:])
        with (self._scratch / name).open("ab") as file:
            file.write(rows.tobytes())
        self._growing[name] = like, count + len(rows)

    def finish(self) -> None:
        for name, (like, count) in self._growing.items():
            header = npy.header_data_from_array_1_0(like) | {"shape": (count, *like.shape[1:])}
            with self._member(name) as member, (self._scratch / name).open("rb") as file:
                npy.write_array_header_1_0(member, header)
                shutil.copyfileobj(file, member)
            (self._scratch / name).unlink()

    def _member(self, name: str) -> IO[bytes]:
        return self._archive.open(f"{name}.npy", "w", force_zip64=True)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Writer]:
    """Gives a `Writer`, whose file takes the place of `path` only once it is complete."""
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as scratch:
        with zipfile.ZipFile(partial := Path(scratch, "arrays.npz"), "w") as archive:
            yield (writer := Writer(archive, Path(scratch)))
            writer.finish()
        sync(partial)
        partial.replace(path)


@dataclass(frozen=True)
class Stored:
    """Describes an array in an open archive. A damaged one raises `ValueError` or `BadZipFile`."""

    archive: zipfile.ZipFile
    name: str
    shape: tuple[int, ...]
    in_columns: bool
    dtype: np.dtype
    start: int

    @classmethod
    def of(cls, archive: zipfile.ZipFile, name: str) -> "Stored":
        with archive.open(f"{name}.npy") as member:
            is_first = npy.read_magic(member) == (1, 0)
            read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            shape, in_columns, dtype = read(member)
            if dtype.hasobject:
                raise ValueError(f"`{name}` holds Python objects, which are never loaded.")
            return cls(archive, name, shape, in_columns, dtype, member.tell())

    def whole(self) -> np.ndarray:
        if math.prod(self.shape) * self.dtype.itemsize > _MOST_BYTES_AT_ONCE:
            raise ValueError(f"`{self.name}` has over {_MOST_BYTES_AT_ONCE >> 30} GiB.")
        with self.archive.open(f"{self.name}.npy") as member:
            return npy.read_array(member)

    def parts(self, rows: int) -> Iterator[np.ndarray]:
        """Yields the array in parts of at most `rows` rows."""
        starts = range(0, self.shape[0], rows)
        if self.in_columns:  # Fortran's order spreads each row over the whole file.
            yield from np.split(self.whole(), starts[1:])
            return
        with self.archive.open(f"{self.name}.npy") as member:
            member.read(self.start)
            for first in starts:
                shape = min(rows, self.shape[0] - first), *self.shape[1:]
                content = member.read(math.prod(shape) * self.dtype.itemsize)
                yield np.frombuffer(content, self.dtype).reshape(shape)
