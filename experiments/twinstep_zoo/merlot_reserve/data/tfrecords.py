"""Finds TFRecord files, and gives random access to their records through a cached index."""

import glob
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from twinstep import UsageError, terminal
from twinstep.caching import IndexBuilder, IndexContents, MappedArray, indexed
from twinstep.datasets import Skipped, report_splits, split_named
from twinstep_zoo.merlot_reserve.data.record import (
    BrokenFile,
    DamagedRecord,
    Place,
    Record,
    places_in,
)

__all__ = ["DamagedRecord", "Record", "RecordFiles", "by_split", "find_files"]

SUFFIXES = ".tfrecord", ".tfrecords", ".tfrec"
Sizes = dict[str, int]


def find_files(key: str, root: str) -> Sizes:
    """Returns the sizes of the files that `dataset.KEY` names, as a folder, file or pattern."""
    path = Path(root)
    found = path.rglob("*") if path.is_dir() else map(Path, glob.glob(root))  # noqa: PTH207
    files = {str(p): p.stat().st_size for p in sorted(found) if p.name.endswith(SUFFIXES)}
    if not files:
        raise UsageError(f"dataset.{key}={root} names no TFRecord file.")
    return files


def by_split(files: Sizes) -> dict[str, Sizes]:
    """Sorts files into `train`, `val` and `test` by their names, and prints what went where."""
    splits = {file: split_named(Path(file).name) or "train" for file in files}
    report_splits({Path(file).name: split for file, split in splits.items()})
    return {
        split: {file: size for file, size in files.items() if splits[file] == split}
        for split in ("train", "val", "test")
    }


@dataclass(frozen=True)
class RecordFiles:
    """Reads the records of some files by row, with `len(records)` and `records[row]`."""

    names: list[str]
    paths: list[Path]
    places: MappedArray
    """Holds each record's file, its number and offset there, and its content's offset and length."""
    digest: str
    """Identifies the records by their checksums, wherever their files lie."""

    @classmethod
    def open(
        cls, files: Mapping[str, int], cache: str | None = None, skip_damaged: bool = False
    ) -> "RecordFiles":
        """Indexes the files. With `skip_damaged`, a broken one is used as far as it is whole."""
        paths = [Path(file).absolute() for file in files]

        def build(builder: IndexBuilder) -> IndexContents:
            places, damage = [], []
            for number, found in enumerate(builder.parts(paths, _scan, lambda path: [path])):
                rows = np.array(found["rows"], np.int64).reshape(-1, 4)
                places.append(np.insert(rows, 0, number, axis=1))
                damage += found["damage"]
                builder.digest(found["checksums"])
            return {"places": np.concatenate(places)}, {"damage": damage}

        index = indexed(cache, paths[0], build, "tfrecords", list(map(str, paths)), splits=True)
        for damage in index.notes["damage"]:
            if not skip_damaged:
                raise UsageError(f"{damage} Fetch it again, or add dataset.skip_damaged=true.")
            terminal.warn(f"{damage} The rest of it is skipped.")
        skipped = Skipped()
        for file in (file for file, size in files.items() if not size):
            skipped.add("empty file(s)", file)
        skipped.report("the TFRecord files")
        return cls(list(files), paths, index.columns["places"], index.digest)

    def __len__(self) -> int:
        return len(self.places.array)

    def __getitem__(self, row: int) -> Record:
        file, number, offset, start, length = self.places.array[row].tolist()
        try:
            with self.paths[file].open("rb") as opened:
                opened.seek(start)
                return Record(Place(self.names[file], number, offset), opened.read(length))
        except OSError as error:
            raise UsageError(f"{self.paths[file]} cannot be read: {error.strerror}.") from None


def _scan(path: Path) -> dict[str, object]:
    """Reads a file's headers and stored checksums, and skips the payloads between them."""
    rows, checksums, damage = [], bytearray(), []
    try:
        with path.open("rb") as file:
            for place, length in places_in(file, path.stat().st_size, Place(str(path), 0, 0)):
                rows.append([place.number, place.offset, start := file.tell(), length])
                file.seek(start + length - 4)
                checksums += file.read(4)
    except BrokenFile as error:
        damage.append(str(error))
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    return {"rows": rows, "checksums": checksums.hex(), "damage": damage}
