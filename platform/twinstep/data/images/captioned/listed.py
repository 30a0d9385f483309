"""Reads tables that have a picture's path and its caption in each row."""

import functools
import posixpath
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twinstep import terminal
from twinstep.data.columns import Texts, TextsWriter
from twinstep.data.images.captioned import coco
from twinstep.data.images.captioned.row_splits import splits_of_rows
from twinstep.data.images.captioned.text import suspects
from twinstep.data.images.decoding import is_image
from twinstep.data.images.files import SAMPLED, Files, indexed_listing, sample
from twinstep.data.index import Index, IndexBuilder, IndexContents, evenly_spaced
from twinstep.data.skipped import Skipped
from twinstep.data.tables import Column, encoding_of, read_table
from twinstep.data.tree import normalised_name
from twinstep.errors import UsageError, listing

IMAGE_NAMES = ("image", "file_name", "path", "image_path", "file_path", "file", "image_name", "img")
CAPTION_NAMES = ("caption", "long_caption", "text", "captions", "prompt", "description", "title")
_SPLIT = Column("", ("split", "subset", "set", "partition"))


@dataclass(frozen=True)
class Listed(Files):
    """Reads the picture files and captions that `index_tables` has indexed, as a `Split`'s store.

    Build it as `Listed(tables[0].parent, index.texts("names"), index.texts("captions"))`. A
    subclass may override `drawn_caption` to choose among several captions, and `known_aspects` to
    save measuring the pictures.
    """

    captions: Texts
    """Holds the caption of each row."""

    def caption(self, row: int) -> str:
        """Returns the caption of a row, as the table has it."""
        return self.captions[row]


def index_tables(
    tables: Sequence[Path],
    columns: Sequence[Column],
    images: str | None,
    builder: IndexBuilder,
    encoding: str | None = None,
) -> IndexContents:
    """Builds the index of tables of pictures and captions, as a build function for `indexed`.

    `columns` describes the column of paths and then that of captions. Paths start from the folder
    `images` or, if that is None, from each table's own folder or its subfolder `images`. A list of
    captions gives one row for each. The tables' `encoding` is detected unless it is given.

    The index has the text columns `names` and `captions`. A name is relative to the first table's
    folder, or else absolute. The note `suspects` lists the rows that are most likely to be damaged.
    `report_unused` tells the user what was left out.
    """
    root, finder, skipped = tables[0].parent, _Finder(builder), Skipped()
    names, captions, lengths = TextsWriter(), TextsWriter(), []
    parents, stated = [], []
    builder.meter.total = len(tables)
    for table in tables:
        builder.watch(table)
        folders = [images] if images else [f"{table.parent}{x}" for x in ("", "/images", "/Images")]
        folders += [] if images else coco.picture_folders(table)
        first, found = len(names), 0
        splits = _stated_splits(table, encoding)
        for line, name, caption in _pairs(table, columns, encoding, skipped):
            parents.append(sys.intern(posixpath.dirname(name)))
            stated.append(splits.get(line, ""))
            path, size = finder.find(folders, name)
            builder.digest(normalised_name(posixpath.basename(path)), size, caption)
            names.append(path.removeprefix(f"{root}/"))
            captions.append(caption)
            lengths.append(len(caption.encode()) if size else 0)
            found += size is not None
        if len(names) == first:
            raise UsageError(f"{table} has no rows.")
        if not found:
            raise UsageError(
                f"None of the pictures in {table} exist, such as {root / names[first]}. "
                "Name the folder that its paths start from with dataset.images=…"
            )
        builder.meter.done += 1
    sample(builder, (root / names[row] for row in evenly_spaced(len(names), SAMPLED)))
    notes = {**suspects(lengths), "skipped": skipped.notes, "folders": finder.counts()}
    places, named = splits_of_rows(parents, stated)
    return names.columns("names") | captions.columns("captions") | {"splits": places}, notes | named


def report_unused(where: object, indexes: Iterable[Index]) -> None:
    """Warns of what the indexes of a dataset's splits leave out, which may share their folders."""
    unnamed = Counter[str]()
    for index in indexes:
        Skipped(index.notes.get("skipped")).report(where)
        for folder, (pictures, named) in index.notes.get("folders", {}).items():
            unnamed[folder] = unnamed.get(folder, pictures) - named
    if unnamed := +unnamed:
        terminal.warn(
            f"In {listing(unnamed, 4)}, skipped {unnamed.total():,} picture(s) that no training "
            "or held-out row names."
        )


def _stated_splits(table: Path, encoding: str | None) -> dict[int, str]:
    """Returns the value of the column `split` by line, or nothing if there is no such column."""
    try:
        with table.open("rb") as file:
            encoding = encoding or encoding_of(file)
        rows = read_table(table, [_SPLIT], encoding)
        return {line: sys.intern(str(value)) for line, (value,) in rows}
    except (UsageError, OSError):  # Any other fault shows when the captions are read.
        return {}


def _pairs(
    table: Path, columns: Sequence[Column], encoding: str | None, skipped: Skipped
) -> Iterator[tuple[int, str, str]]:
    def records_in(document: Any) -> Iterable[Any] | None:
        return coco.records(table, document, skipped) if coco.is_coco(document) else None

    for line, (name, value) in read_table(table, columns, encoding, records_in):
        if not (name and isinstance(name, str)) or "\0" in name:
            raise UsageError(f"{table}, line {line}, has no picture's path, but {name!r}.")
        for caption in value if value and isinstance(value, list) else [value or ""]:
            if not isinstance(caption, str | int | float):
                raise UsageError(f"{table}, line {line}, has a caption that is not text: {caption}")
            text = str(caption).encode(errors="replace").decode()
            yield line, name.strip().replace("\\", "/"), text


class _Finder:
    """Looks files up in their folders' listings, which an interrupted build keeps."""

    def __init__(self, builder: IndexBuilder) -> None:
        self._files = functools.cache(functools.partial(_files_in, builder))
        self._named: dict[str, set[str]] = defaultdict(set)

    def counts(self) -> dict[str, tuple[int, int]]:
        """Counts, for each folder that was used, its pictures and those that were looked up."""
        named: dict[str, set[str]] = defaultdict(set)
        pictures = {}
        for parent, names in self._named.items():
            named[folder := str(Path(parent).resolve())].update(filter(is_image, names))
            pictures[folder] = sum(map(is_image, self._files(parent)))
        return {folder: (count, len(named[folder])) for folder, count in pictures.items()}

    def find(self, folders: Sequence[str], name: str) -> tuple[str, int | None]:
        """Returns the file's path and size, or its expected path and None if it is missing."""
        for folder in folders:
            parent, base = posixpath.split(posixpath.join(folder, name))
            if found := self._files(parent).get(normalised_name(base)):
                self._named[parent].add(found[0])
                return posixpath.join(parent, found[0]), found[1]
        return posixpath.join(folders[0], name), None


def _files_in(builder: IndexBuilder, parent: str) -> dict[str, tuple[str, int]]:
    if not (folder := Path(parent)).is_dir():
        builder.watch(folder)
        return {}
    _, names, sizes = indexed_listing(builder, folder)
    return {normalised_name(name): (name, size) for name, size in zip(names, sizes, strict=True)}
