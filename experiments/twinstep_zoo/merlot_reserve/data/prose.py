"""Reads text that is unrelated to the videos, directly from its files and at random offsets."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from twinstep import UsageError
from twinstep.caching import (
    IndexBuilder,
    IndexContents,
    MappedArray,
    Texts,
    TextsWriter,
    indexed,
    indexed_listing,
)
from twinstep.files import encoding_of, walk

_HELD_OUT = 0.05
_PASSAGE = 2**14


@dataclass(frozen=True)
class Prose:
    """Covers the bytes from `start` to `end` of all the text files laid end to end."""

    paths: Texts
    encodings: Texts
    bounds: MappedArray
    start: int
    end: int
    digest: str

    def passage(self, place: float, characters: int) -> str:
        """Returns whole words from one file, at about the fraction `place` of the range."""
        at, bounds = self.start + int(place * (self.end - self.start)), self.bounds.array
        number = int(np.searchsorted(bounds, at, "right")) - 1
        encoding, first = self.encodings[number], int(bounds[number])
        unit = {"utf-16": 2, "utf-32": 4}.get(encoding[:6], 1)
        low, high = max(self.start, first) - first, min(self.end, int(bounds[number + 1])) - first
        offset = max(low, min(at - first, high - unit * characters)) // unit * unit
        with Path(self.paths[number]).open("rb") as file:
            mark = file.read(unit) if encoding in ("utf-16", "utf-32") and offset else b""
            file.seek(offset)
            content = file.read(min(unit * characters, high - offset))
        words = (mark + content).decode(encoding, errors="ignore").split()
        cut_short = offset + len(content) < bounds[number + 1] - first
        return " ".join(words[bool(offset) : len(words) - cut_short])

    def sample(self, most_bytes: int) -> Iterator[str]:
        count = max(1, min(most_bytes, self.end - self.start) // _PASSAGE)
        return (self.passage(number / count, _PASSAGE) for number in range(count))


def open_prose(location: str, cache: str | None) -> tuple[Prose, Prose]:
    """Returns the prose for training and the prose for validation, which is the last twentieth."""
    path = Path(location)
    index = indexed(cache, path, functools.partial(_build, path), "prose")
    bounds = index.columns["bounds"]
    size = int(bounds.array[-1])
    turn = int(size * (1 - _HELD_OUT))
    part = functools.partial(Prose, index.texts("paths"), index.texts("encodings"), bounds)
    return part(0, turn, index.digest), part(turn, size, index.digest)


def _build(root: Path, builder: IndexBuilder) -> IndexContents:
    found = [root]
    if root.is_dir():
        folders = walk(root, functools.partial(indexed_listing, builder))
        found = [root / prefix / name for prefix, each in folders for name in each.files]
    paths, encodings, bounds = TextsWriter(), TextsWriter(), [0]
    for path in found:
        if path.suffix.lower() == ".txt" and (size := path.stat().st_size):
            encodings.append(builder.part(path, _encoding))
            paths.append(str(path))
            bounds.append(bounds[-1] + size)
            builder.digest(path.name, size)
    if not paths:
        raise UsageError(f"dataset.prose={root} holds no text. Name a .txt file, or their folder.")
    columns = paths.columns("paths") | encodings.columns("encodings")
    return columns | {"bounds": np.array(bounds)}, {}


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        return encoding_of(file)
