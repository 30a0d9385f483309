"""Finds TFRecord files, and gives random access to their records through a cached index."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from twinstep import UsageError, shards
from twinstep.caching import (
    IndexBuilder,
    IndexContents,
    MappedArray,
    Meter,
    cache_folder,
    indexed,
    locked,
    short_hash,
)
from twinstep.datasets import Skipped, report_splits, split_named
from twinstep.files import sync
from twinstep_zoo.merlot_reserve.data.record import (
    CHECKSUM_BYTES,
    BrokenFile,
    DamagedRecord,
    Place,
    Record,
    places_in,
)

__all__ = ["DamagedRecord", "Record", "RecordFiles", "by_split", "find_files"]

SUFFIXES = ".tfrecord", ".tfrecords", ".tfrec"
RETRIES = 10

Sizes = dict[str, int]
"""Holds the sizes of files by their paths or URLs, in order."""


def find_files(key: str, root: str, skipped: Skipped | None = None) -> Sizes:
    """Returns the files that `dataset.KEY` names, as a folder, a file or a pattern, or at a URL.

    What is left out is added to `skipped`, and without it is reported at once.
    """
    noted = skipped or Skipped()
    place = root if shards.is_url(root) else str(Path(root).absolute())
    found = shards.find_shards(key, place, noted, SUFFIXES)
    if not any(found.values()):
        raise UsageError(f"dataset.{key}={root} names only empty files. Fetch them again.")
    for file in (file for file, size in found.items() if not size):
        noted.add("empty file(s)", file)
    if not skipped:
        noted.report(root)
    return {file: size for file, size in found.items() if size}


def by_split(files: Sizes) -> dict[str, Sizes]:
    """Sorts files into `train`, `val` and `test` by their names, and prints what went where."""
    splits, names = shards.splits_of(files), shards.relative_names(files)
    if set(splits.values()) == {"train"}:  # That is also the answer if none is for training.
        splits = {file: split_named(Path(file).name) or "train" for file in files}
    report_splits(dict(zip(names, splits.values(), strict=True)))
    return {
        split: {file: size for file, size in files.items() if splits[file] == split}
        for split in ("train", "val", "test")
    }


class _File(NamedTuple):
    name: str
    """Holds the path or URL that messages give."""
    path: Path

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class RecordFiles:
    """Reads the records of some files by row, with `len(records)` and `records[row]`."""

    files: Sequence[_File]
    places: MappedArray
    """Holds each record's file, number and offset, and then its content's offset and length."""
    digest: str
    """Identifies the records by their checksums, wherever their files lie."""

    @classmethod
    def open(
        cls,
        files: Mapping[str, int],
        cache: str | None = None,
        skip_damaged: bool = False,
        retries: int = RETRIES,
    ) -> "RecordFiles":
        """Indexes one file or more, after copying those at a URL to the cache.

        With `skip_damaged`, a file that is cut short or garbled is used as far as it is whole.
        """
        copies = _copied({n: size for n, size in files.items() if shards.is_url(n)}, cache, retries)
        local = [_File(name, copies.get(name) or Path(name).absolute()) for name in files]

        def build(builder: IndexBuilder) -> IndexContents:
            places, damage = [], []
            for number, found in enumerate(builder.parts(local, _scan, lambda file: [file.path])):
                rows = np.array(found["rows"], np.int64).reshape(-1, 4)
                places.append(np.insert(rows, 0, number, axis=1))
                damage += found["damage"]
                builder.digest(found["checksums"])
            return {"places": np.concatenate(places)}, {"damage": damage}

        index = indexed(cache, local[0].path.parent, build, "tfrecords", ascii(local), splits=True)
        for damage in index.notes["damage"]:
            shards.report_damage(damage, skip_damaged)
        return cls(local, index.columns["places"], index.digest)

    def __len__(self) -> int:
        return len(self.places.array)

    def __getitem__(self, row: int) -> Record:
        file, number, offset, start, length = self.places.array[row].tolist()
        name, path = self.files[file]
        try:
            with path.open("rb") as opened:
                opened.seek(start)
                return Record(Place(name, number, offset), opened.read(length))
        except OSError as error:
            raise UsageError(f"{path} cannot be read: {error.strerror}.") from None


def _scan(each: _File) -> dict[str, object]:
    """Reads a file's headers and stored checksums, and skips the payloads between them."""
    rows, checksums, damage = [], bytearray(), []
    try:
        with each.path.open("rb") as file:
            for place, length in places_in(file, each.path.stat().st_size, Place(each.name, 0, 0)):
                rows.append([place.number, place.offset, start := file.tell(), length])
                file.seek(start + length - CHECKSUM_BYTES)
                checksums += file.read(CHECKSUM_BYTES)
    except BrokenFile as error:
        damage.append(str(error))
    except OSError as error:
        raise UsageError(f"{each.path} cannot be read: {error.strerror}.") from None
    return {"rows": rows, "checksums": checksums.hex(), "damage": damage}


def _copied(urls: Sizes, cache: str | None, retries: int) -> dict[str, Path]:
    """Returns each URL's copy in the cache. A file that was replaced is copied again."""
    folder, stamps = cache_folder(cache) / "tfrecords", shards.stamps(list(urls))
    copies = {
        url: folder / f"{short_hash([url, size, stamp])}-{Path(url).name}"
        for (url, size), stamp in zip(urls.items(), stamps, strict=True)
    }
    if all(copy.exists() for copy in copies.values()):
        return copies
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder), Meter(f"Copying records to {folder}", "files") as meter:
            meter.total = len(copies)
            for url, copy in copies.items():
                if not copy.exists():
                    _copy(url, urls[url], copy, retries)
                meter.advance(1)
    except OSError as error:
        raise UsageError(
            f"Records cannot be copied to {folder}: {error.strerror}. Name another folder with "
            "dataset.cache=…"
        ) from None
    return copies


def _copy(url: str, size: int, copy: Path, retries: int) -> None:
    partial = copy.with_name(f".{copy.name}")
    with shards.opened(url, size, retries) as source, partial.open("wb") as target:
        shutil.copyfileobj(source, target)
    sync(partial)
    partial.replace(copy)
