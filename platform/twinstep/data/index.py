"""What is slow to learn about a dataset, kept outside it until the files it came from change.

An index is a few columns and `index.json`, which is written last and names them. Columns are never
changed or removed, because a running job may still read those of an earlier state of the data.
"""

import contextlib
import hashlib
import json
import os
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from twinstep.contracts.draws import stable_hash
from twinstep.data.columns import MappedArray, Texts
from twinstep.errors import UsageError
from twinstep.host import files
from twinstep.host.cache import cache_folder, locked
from twinstep.host.progress import Meter

_LAYOUT = 1
"""Raise this when the contents of any index change, so that all are built again."""
_CLOCK_TICK = 0.02

Stamp = list[int] | None
IndexContents = tuple[Mapping[str, np.ndarray], dict[str, Any]]
"""Columns, and notes as JSON."""


@dataclass(frozen=True)
class Index:
    columns: Mapping[str, MappedArray]
    notes: Mapping[str, Any]
    digest: str
    """Of all that `Builder.digest` was given."""

    def texts(self, name: str) -> Texts:
        return Texts(self.columns[name], self.columns[f"{name}_bounds"])


class IndexBuilder:
    """What the function that builds an index is given."""

    def __init__(self, journal: IO[bytes], meter: Meter) -> None:
        self.meter, self._journal = meter, journal
        self.stamps: dict[str, Stamp] = {}
        self.hash = hashlib.sha256()
        self._parts: dict[str, bytes] = {}
        journal.seek(0)
        for line in journal:
            name, _, part = line.partition(b"\t")
            self._parts[name.decode(errors="replace")] = part

    def digest(self, *values: object) -> None:
        """Adds to the fingerprint, so nothing here may say where the data lies."""
        self.hash.update(json.dumps(values).encode())

    def watch(self, path: Path) -> None:
        """Makes the index stale if `path` changes from now on."""
        stamp = self.stamps[str(path)] = _stamp(path)
        # A second change within one tick of the file system's clock would leave the same stamp.
        if stamp and 0 <= time.time() - stamp[-1] / 1e9 < _CLOCK_TICK:
            time.sleep(_CLOCK_TICK)

    def part(self, path: Path, read: Callable[[Path], Any]) -> Any:
        """Watches `path`. What `read` makes of it, as JSON, survives an interrupted build."""
        self.watch(path)
        name = json.dumps([str(path), self.stamps[str(path)]])
        with contextlib.suppress(KeyError, ValueError):  # never read, or cut short by a kill
            count, part = json.loads(self._parts.pop(name))
            self.meter.tick(count)
            return part
        before = self.meter.count
        part = read(path)
        self._journal.write(f"\n{name}\t{json.dumps([self.meter.count - before, part])}".encode())
        self._journal.flush()
        return part


def indexed(
    cache: str | None,
    place: Path,
    build: Callable[[IndexBuilder], IndexContents],
    *settings: object,
    task: str = "Indexing",
) -> Index:
    """The index of `place`, built first if need be. `settings` are all else that shapes it."""
    folder = cache_folder(cache) / "indexes" / f"{stable_hash(_LAYOUT, place, *settings):016x}"
    if index := _current(folder):
        return index
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            if index := _current(folder):
                return index
            journal = folder / "journal"
            with journal.open("a+b") as file, Meter(f"{task} {place}", "files") as meter:
                builder = IndexBuilder(file, meter)
                try:
                    index = _publish(folder, builder, *build(builder))
                except UsageError:
                    journal.unlink(missing_ok=True)  # the repair may change no folder's stamp
                    raise
            journal.unlink(missing_ok=True)
            return index
    except OSError as error:
        raise UsageError(
            f"The index of {place} cannot be written to {folder}: {error.strerror}. "
            "Name another folder with dataset.cache=…"
        ) from None


def evenly_spaced(count: int, most: int) -> Sequence[int]:
    """Up to `most` rows, spread over all."""
    return np.linspace(0, count - 1, min(most, count)).round().astype(int).tolist()


def _stamp(path: Path | str) -> Stamp:
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _current(folder: Path) -> Index | None:
    try:
        record = json.loads((folder / "index.json").read_bytes())
        whole = all((folder / name).stat().st_size == n for name, n in record["files"].values())
        fresh = all(_stamp(path) == stamp for path, stamp in record["stamps"].items())
        return _described(folder, record) if whole and fresh else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _described(folder: Path, record: dict[str, Any]) -> Index:
    columns = {column: MappedArray(folder / name) for column, (name, _) in record["files"].items()}
    return Index(columns, record["notes"], record["digest"])


def _publish(
    folder: Path, builder: IndexBuilder, columns: Mapping[str, np.ndarray], notes: dict[str, Any]
) -> Index:
    written = {}
    for column, values in columns.items():
        content = hashlib.sha256(np.ascontiguousarray(values).tobytes()).hexdigest()[:16]
        path, partial = folder / f"{column}-{content}.npy", folder / f".{secrets.token_hex(4)}.npy"
        try:
            np.save(partial, values)
            files.sync(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        written[column] = [path.name, path.stat().st_size]
    digest = builder.hash.hexdigest()
    record = {"files": written, "notes": notes, "digest": digest, "stamps": builder.stamps}
    files.write_text(folder / "index.json", json.dumps(record))
    return _described(folder, record)
