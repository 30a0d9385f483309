"""Stores prepared segments in the cache: a file for each video, and an index of their places.

A video's file is named by a hash of everything that determines its content, so adding videos never
prepares the others again.
"""

import hashlib
import json
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from twinstep import UsageError, files
from twinstep.caching import Index, IndexBuilder, TextsWriter, cache_folder
from twinstep.datasets import stable_hash
from twinstep_zoo.merlot_reserve.data.remarks import Remarks
from twinstep_zoo.merlot_reserve.data.segments import Segment
from twinstep_zoo.merlot_reserve.data.siblings import Video
from twinstep_zoo.merlot_reserve.data.subtitles import Reading, Unusable

LAYOUT = 1
"""Versions the cached segments. Raise it when a change makes segments come out differently."""


@dataclass(frozen=True)
class Store:
    folder: Path
    index: Index

    def __getitem__(self, row: int) -> Segment:
        video, offset, size = self.index.columns["places"].array[row].tolist()
        path = self.folder / self.index.texts("files")[video]
        try:
            with path.open("rb") as file:
                file.seek(offset)
                return Segment.unpacked(file.read(size))
        except (OSError, ValueError) as error:
            raise UsageError(
                f"The prepared video {path} cannot be read ({error}). Remove it if it is there, "
                "and repeat the command."
            ) from None


def store_folder(cache: str | None) -> Path:
    return cache_folder(cache) / "videos"


Record = dict[str, Any]
"""Describes a video's file, as JSON: its name, its segments' numbers and sizes, and a digest."""
Cutter = Callable[[Remarks], Iterable[tuple[int, Segment]]]


@dataclass(frozen=True)
class Shelf:
    """Writes videos' files. Any number of processes may do so at once."""

    folder: Path
    scratch: Path

    def put(self, video: Video, cut: Cutter, reading: Reading, *settings: object) -> Record:
        """Returns a video's record, and calls `cut` only if the video is not in the cache yet."""
        stamps = [_stamp(path) for path in video.files]
        if reading != Reading(format_1=True):  # Those files keep the names that they had.
            settings = *settings, reading
        path = self.folder / f"{stable_hash(LAYOUT, video.files, stamps, *settings):016x}.segments"
        record = _record_of(path) or _write(path, cut, self.scratch)
        return {"skipped": [], **record, "file": path.name}


class StoreWriter:
    """Lists the prepared videos' segments for the index."""

    def __init__(self, builder: IndexBuilder, cache: str | None) -> None:
        self._builder, self.shelf = builder, Shelf(store_folder(cache), builder.scratch)
        self._files, self._places = TextsWriter(), [np.zeros((0, 3), np.int64)]
        self._rows = 0
        self.shelf.folder.mkdir(parents=True, exist_ok=True)

    def has_lost(self, record: Record | None) -> bool:
        """Says whether a video's file was removed from the cache after it was prepared."""
        return record is not None and not (self.shelf.folder / record["file"]).exists()

    def add(self, record: Record) -> tuple[int, list[int]]:
        """Adds a video, and returns its first row in the store and its segments' numbers."""
        self._builder.watch(self.shelf.folder / record["file"])
        self._builder.digest(record["digest"])
        numbers, sizes = np.array(record["segments"], np.int64).reshape(-1, 2).T
        order = np.argsort(numbers)
        places = [np.full_like(sizes, len(self._files)), np.cumsum(sizes) - sizes, sizes]
        self._places.append(np.stack(places, 1)[order])
        self._files.append(record["file"])
        self._rows += len(sizes)
        return self._rows - len(sizes), numbers[order].tolist()

    def columns(self) -> dict[str, np.ndarray]:
        return {"places": np.concatenate(self._places), **self._files.columns("files")}


def _stamp(path: Path) -> list[int]:
    try:
        status = path.stat()
    except OSError as error:
        raise Unusable(f"cannot be read: {path.name}: {error.strerror}") from None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _record_of(path: Path) -> Record | None:
    try:
        record: Record = json.loads(path.with_suffix(".json").read_bytes())
        return record if path.stat().st_size == sum(n for _, n in record["segments"]) else None
    except (OSError, ValueError):
        return None


def _write(path: Path, cut: Cutter, scratch: Path) -> Record:
    partial, digest, sizes = scratch / f".{secrets.token_hex(8)}", hashlib.sha256(), []
    remarks = Remarks()
    try:
        with partial.open("wb") as file:
            for number, segment in cut(remarks):
                sizes.append((number, file.write(segment.packed())))
                # The digest omits pixels and sound, whose last bits differ between machines.
                digest.update(json.dumps([number, segment.speed, segment.words]).encode())
        files.sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    record = {"segments": sizes, "digest": digest.hexdigest(), "skipped": remarks.skipped}
    files.write_text(path.with_suffix(".json"), json.dumps(record))
    return record
