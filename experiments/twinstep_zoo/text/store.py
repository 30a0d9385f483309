"""Keeps arrays in the cache that are too long for memory, and publishes them whole or not at all.

`twinstep.caching.indexed` would hold the arrays in memory, and finds them by the data's path.
"""

import contextlib
import hashlib
import json
import secrets
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from twinstep import UsageError
from twinstep.caching import MappedArray, cache_folder, locked
from twinstep.files import sync, write_text

_LAYOUT = 1
"""Versions all entries. Raise it when the same input would give other contents."""
_RECORD = "entry.json"
_CHUNK = 2**16


@dataclass(frozen=True)
class Entry:
    folder: Path
    notes: dict[str, Any]

    def column(self, name: str) -> MappedArray:
        return MappedArray(self.folder / f"{name}.npy")

    def chunks(self, name: str) -> Iterator[np.ndarray]:
        """Yields a column in parts. Each has a mapping of its own, so none stays in memory."""
        for start in range(0, len(self.column(name).array), _CHUNK):
            yield self.column(name).array[start : start + _CHUNK]


class ColumnWriter:
    """Appends values to a .npy file, and hashes them."""

    def __init__(self, path: Path, dtype: np.dtype) -> None:
        self._dtype, self._file = dtype, path.open("wb")
        self.count, self.hash = 0, hashlib.sha256()
        self._write_header()

    def append(self, values: Any) -> None:
        content = np.asarray(values, self._dtype).tobytes()
        self._file.write(content)
        self.hash.update(content)
        self.count += len(values)

    def close(self) -> None:
        with self._file:
            self._file.seek(0)
            self._write_header()

    def _write_header(self) -> None:
        # NumPy pads the header so that the length can grow in place.
        header = np.lib.format.header_data_from_array_1_0(np.empty(0, self._dtype))
        np.lib.format.write_array_header_1_0(self._file, header | {"shape": (self.count,)})


NewColumn = Callable[[str, np.dtype], ColumnWriter]


def home_of(cache: str | None, key: object) -> Path:
    """Returns the folder of the entry for the JSON value `key`."""
    name = hashlib.sha256(json.dumps([_LAYOUT, key]).encode()).hexdigest()[:32]
    return cache_folder(cache) / "tokens" / name


def cached(
    home: Path,
    build: Callable[[NewColumn], dict[str, Any]],
    waiting: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext,
) -> Entry:
    """Returns the entry in `home`. One process builds it, while the others are in `waiting`.

    `build` writes the columns, and returns notes that JSON can hold.
    """
    if entry := _finished(home):
        return entry
    try:
        home.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as lock:
            with waiting():
                lock.enter_context(locked(home))
            return _finished(home) or _built(home, build)
    except OSError as error:
        raise UsageError(
            f"The tokens cannot be written to {home}: {error.strerror}. "
            "Name another folder with dataset.cache=…"
        ) from None


def _finished(home: Path) -> Entry | None:
    try:
        record = json.loads((home / _RECORD).read_bytes())
        whole = all((home / name).stat().st_size == size for name, size in record["sizes"].items())
        return Entry(home, record["notes"]) if whole else None
    except (OSError, ValueError, KeyError):
        return None


def _built(home: Path, build: Callable[[NewColumn], dict[str, Any]]) -> Entry:
    draft = home / f"draft-{secrets.token_hex(4)}"
    draft.mkdir()
    try:
        with contextlib.ExitStack() as columns:

            def new_column(name: str, dtype: np.dtype) -> ColumnWriter:
                writer = ColumnWriter(draft / f"{name}.npy", dtype)
                return columns.enter_context(contextlib.closing(writer))

            notes = build(new_column)
        sizes = {}
        for path in list(draft.iterdir()):
            sync(path)
            sizes[path.name] = path.replace(home / path.name).stat().st_size
        write_text(home / _RECORD, json.dumps({"sizes": sizes, "notes": notes}))
    except FileNotFoundError:
        # On a file system without locks, another rank may have finished and cleared the drafts.
        if entry := _finished(home):
            return entry
        raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    for abandoned in home.glob("draft-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    return Entry(home, notes)
