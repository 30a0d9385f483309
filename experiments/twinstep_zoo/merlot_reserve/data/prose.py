"""Reads text that is unrelated to the videos, directly from its files and at random offsets."""

import codecs
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
from twinstep.datasets import in_format_1, report_splits, splits_among
from twinstep.files import walk
from twinstep_zoo.merlot_reserve.data.remarks import Account, Remarks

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


def open_prose(
    location: str, cache: str | None, encoding: str | None = None
) -> tuple[Prose, Prose]:
    """Returns the prose for training, and that for validation.

    The latter is the files that are named so, and without any the last twentieth.
    """
    path, encoding = Path(location), encoding and codecs.lookup(encoding).name
    build = functools.partial(_build, path, encoding, in_format_1())
    index = indexed(cache, path, build, "prose", encoding, in_format_1())
    Account(index.notes["account"]).report(path)
    report_splits(index.notes["splits"])
    bounds = index.columns["bounds"]
    size = int(bounds.array[-1])
    turn = index.notes["first_held_out"] or int(size * (1 - _HELD_OUT))
    part = functools.partial(Prose, index.texts("paths"), index.texts("encodings"), bounds)
    return part(0, turn, index.digest), part(turn, size, index.digest)


def _build(root: Path, given: str | None, format_1: bool, builder: IndexBuilder) -> IndexContents:
    account = Account()
    if not (found := _find(root, builder, account)):
        raise UsageError(f"dataset.prose={root} holds no text. Name a .txt file, or their folder.")
    splits = splits_among(found)
    if format_1 or "train" not in splits.values():
        splits = dict.fromkeys(found, "train")
    paths, encodings, bounds, first_held_out = TextsWriter(), TextsWriter(), [0], 0
    used = [name for split in ("train", "val") for name in found if splits[name] == split]
    read = functools.partial(_encoding, given)
    results = builder.parts([found[name] for name in used], read, lambda path: [path])
    for name, (encoding, remarks) in zip(used, results, strict=True):
        account.add(remarks, name[: name.rfind("/") + 1])
        path = found[name]
        if splits[name] == "val" and not first_held_out:
            builder.digest("held out")
            first_held_out = bounds[-1]
        encodings.append(encoding)
        paths.append(str(path))
        bounds.append(bounds[-1] + (size := path.stat().st_size))
        builder.digest(path.name, size)
    if given:
        builder.digest(given)
    for name in (name for name in found if splits[name] == "test"):
        account.skipped.add("file(s) of test prose", name)
    named = {name: split for name, split in splits.items() if split != "test"}
    notes = {"account": account.notes, "splits": named, "first_held_out": first_held_out}
    columns = paths.columns("paths") | encodings.columns("encodings")
    return columns | {"bounds": np.array(bounds)}, notes


def _encoding(given: str | None, path: Path) -> tuple[str, dict[str, Any]]:
    return (remarks := Remarks()).encoding(path, given), vars(remarks)


def _find(root: Path, builder: IndexBuilder, account: Account) -> dict[str, Path]:
    listed = {root.name: root}
    if root.is_dir():
        folders = walk(root, functools.partial(indexed_listing, builder))
        listed = {p + name: root / p / name for p, each in folders for name in each.files}
    found = {}
    for name, path in listed.items():
        if path.suffix.lower() != ".txt":
            account.skipped.add("file(s) that are not .txt", name)
        elif path.is_file() and path.stat().st_size:
            found[name] = path
        else:
            builder.watch(path)
            account.skipped.add("empty or missing file(s)", name)
    return found
