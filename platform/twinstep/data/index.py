"""Caches what is slow to learn about a dataset, outside it, until its files change.

An index is a few columns and `index.json`, which is written last and names them. Columns are never
changed or removed, because a running job may still read those of an earlier state of the data.
"""

import contextlib
import functools
import hashlib
import io
import json
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from twinstep.contracts.draws import stable_hash
from twinstep.data.columns import MappedArray, Texts
from twinstep.data.parallel import on_all_cores, own_share
from twinstep.errors import UsageError
from twinstep.host import files
from twinstep.host.cache import cache_folder, locked
from twinstep.host.parts import PartDone, as_part, current_part
from twinstep.host.progress import Meter

_LAYOUT = 1
"""Versions all indexes. Raise it when the contents of any change, so that all are rebuilt."""
_CLOCK_TICK = 0.02
_SCRATCH = "parts"

T = TypeVar("T")
Stamp = list[int] | None
IndexContents = tuple[Mapping[str, np.ndarray], dict[str, Any]]
"""Describes what a build function returns: arrays by name, and notes that JSON can hold."""


@dataclass(frozen=True)
class Index:
    """Holds a finished index, as `indexed` returns it."""

    columns: Mapping[str, MappedArray]
    """Maps each name to the array that the build function returned, now on disk."""
    notes: Mapping[str, Any]
    """Holds the notes that the build function returned."""
    digest: str
    """Holds the hash of all values that were passed to `IndexBuilder.digest`."""

    def texts(self, name: str) -> Texts:
        """Returns the column of strings that `TextsWriter.columns(name)` made."""
        return Texts(self.columns[name], self.columns[f"{name}_bounds"])


class IndexBuilder:
    """Records the files that an index depends on, and its fingerprint, while it is built.

    `indexed` passes one to the build function. Its attribute `meter` is the `Meter` that shows the
    progress, and `scratch` is a folder in the cache that is removed once the index is finished.
    """

    def __init__(self, journal: IO[bytes], meter: Meter, scratch: Path | None = None) -> None:
        self.meter, self._journal, self._scratch = meter, journal, scratch
        self.has_all_parts = False
        self.stamps: dict[str, Stamp] = {}
        self.hash = hashlib.sha256()
        self._parts: dict[str, bytes] = {}
        journal.seek(0)
        for line in journal:
            name, _, part = line.partition(b"\t")
            self._parts[name.decode(errors="replace")] = part

    @property
    def scratch(self) -> Path:
        """Returns a folder for unfinished files, which may be renamed into the cache from there."""
        assert self._scratch, "Only a builder that `indexed` made has a scratch folder."
        self._scratch.mkdir(exist_ok=True)
        return self._scratch

    def digest(self, *values: object) -> None:
        """Adds values that JSON can hold to the fingerprint, `Index.digest`.

        Leave out absolute paths, since the fingerprint must stay the same when the data moves.
        """
        self.hash.update(json.dumps(values).encode())

    def watch(self, path: Path) -> None:
        """Makes the index stale if `path` changes, appears or disappears from now on.

        Call it before reading the path. A folder changes when its entries do, but not when a file
        in it is overwritten.
        """
        stamp = self.stamps[str(path)] = _stamp(path)
        # A second change within one tick of the file system's clock would leave the same stamp.
        if stamp and 0 <= time.time() - stamp[-1] / 1e9 < _CLOCK_TICK:
            time.sleep(_CLOCK_TICK)

    def part(self, path: Path, read: Callable[[Path], Any]) -> Any:
        """Watches `path`, and returns `read(path)`, which JSON must be able to hold.

        The result is journalled, so a build that resumes after an interruption does not read an
        unchanged path again. It then gets the result back from JSON, with lists for tuples.
        """
        self.watch(path)
        name = json.dumps([str(path), self.stamps[str(path)]])
        with contextlib.suppress(KeyError, ValueError):  # The entry is absent or was cut short.
            count, part = json.loads(self._parts.pop(name))
            self.meter.tick(count)
            return part
        before = self.meter.count
        part = read(path)
        self._journal.write(f"\n{name}\t{json.dumps([self.meter.count - before, part])}".encode())
        self._journal.flush()
        return part

    def parts(
        self,
        items: Sequence[T],
        work: Callable[[T], Any],
        paths: Callable[[T], Iterable[Path]] = lambda item: (),
        check: Callable[[list[T]], object] = lambda items: None,
        size: Callable[[T], int] = lambda item: 1,
    ) -> Iterator[Any]:
        """Does `work` on each item, on all cores, and then yields the results in order, from JSON.

        `paths` gives the files that an item's result depends on, which are watched. Each result is
        stored at once under their stamps and the item's `repr`, so an interrupted build repeats
        only what was in hand. `check` is first given the items that this process is about to do,
        to refuse early what shows quickly. `size` counts an item's files, for the progress display.
        `work` must be fit for `on_all_cores`.

        With `indexed(..., splits=True)`, the tasks of a split `twinstep prepare` each do a share of
        the items. A build should then call this once, and do nothing slow before it.
        """
        scratch = self.scratch

        def file_of(item: T) -> Path:
            for path in (watched := list(paths(item))):
                self.watch(path)
            name = ascii((item, [self.stamps[str(path)] for path in watched]))
            return scratch / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.json"

        stored = functools.cache(lambda number: file_of(items[number]))
        numbers, meter = range(len(items)), self.meter
        with own_share(scratch, numbers, lambda number: stored(number).exists()) as missing:
            check([items[number] for number in missing])
            meter.count, meter.done, meter.total = 0, 0, len(missing)
            jobs = [_Job(items[number], stored(number)) for number in missing]
            on_all_cores(
                functools.partial(_do, work), jobs, lambda job: meter.advance(size(job.item))
            )
        if current_part():
            raise _AllPartsThere
        self.has_all_parts = True
        return (_result(work, _Job(items[number], stored(number))) for number in numbers)


class _AllPartsThere(BaseException):
    """Takes a task that finds no share missing out of its build, to join the parts under a lock."""


@dataclass(frozen=True)
class _Job:
    item: Any
    file: Path

    def __str__(self) -> str:
        return str(self.item)


def _do(work: Callable[[Any], Any], job: _Job) -> None:
    # Nothing is flushed to the disk, since `_result` repeats a job whose file a crash has cut.
    partial = job.file.with_name(f".{secrets.token_hex(8)}")
    partial.write_text(json.dumps(work(job.item)))
    partial.replace(job.file)


def _result(work: Callable[[Any], Any], job: _Job) -> Any:
    with contextlib.suppress(OSError, ValueError):
        return json.loads(job.file.read_bytes())
    _do(work, job)
    return json.loads(job.file.read_bytes())


def indexed(
    cache: str | None,
    place: Path,
    build: Callable[[IndexBuilder], IndexContents],
    *settings: object,
    task: str = "Indexing",
    splits: bool = False,
) -> Index:
    """Returns the index of the data at `place`, and builds it first if it is missing or stale.

    `build` takes an `IndexBuilder`, and returns the columns and the notes. It runs under a lock, so
    only one process builds. The index is cached under `cache_folder(cache)`, and is found again by
    `place` and `settings`, which must include every other value that affects its contents. `task`
    labels the progress display. `splits` says that `build` calls `IndexBuilder.parts`, and lets the
    tasks of a split `twinstep prepare` run it side by side up to there.
    """
    folder = cache_folder(cache) / "indexes" / f"{stable_hash(_LAYOUT, place, *settings):016x}"
    if part := splits and current_part():
        part.split_something = True
    if index := _current(folder):
        return index
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if part:
            meter = Meter(f"{task} {place}, part {part}", "files")
            with meter, contextlib.suppress(_AllPartsThere):
                build(IndexBuilder(io.BytesIO(), meter, folder / _SCRATCH))
        with locked(folder), as_part(None):
            return _current(folder) or _built(folder, build, f"{task} {place}")
    except (OSError, PartDone) as error:
        if index := _current(folder):  # Another process finished, and removed the scratch folder.
            return index
        if isinstance(error, PartDone):
            raise
        raise UsageError(
            f"The index of {place} cannot be written to {folder}: {error.strerror}. "
            "Name another folder with dataset.cache=…"
        ) from None


def _built(folder: Path, build: Callable[[IndexBuilder], IndexContents], task: str) -> Index:
    journal = folder / "journal"
    with journal.open("a+b") as file, Meter(task, "files") as meter:
        builder = IndexBuilder(file, meter, folder / _SCRATCH)
        try:
            index = _publish(folder, builder, *build(builder))
        except UsageError:
            # The user's repair may change no stamp, so nothing that led to the refusal is kept.
            journal.unlink(missing_ok=True)
            if builder.has_all_parts:
                shutil.rmtree(folder / _SCRATCH, ignore_errors=True)
            raise
    journal.unlink(missing_ok=True)
    shutil.rmtree(folder / _SCRATCH, ignore_errors=True)
    return index


def evenly_spaced(count: int, most: int) -> Sequence[int]:
    """Returns up to `most` row numbers, spread evenly over `range(count)`."""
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
