"""Reads tables that have a picture's path and its caption in each row."""

import functools
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from twinstep.data.columns import Texts, TextsWriter
from twinstep.data.images.captioned.text import suspects
from twinstep.data.images.files import SAMPLED, Files, indexed_listing, sample
from twinstep.data.index import IndexBuilder, IndexContents, evenly_spaced
from twinstep.data.tables import Column, read_table
from twinstep.data.tree import normalised_name
from twinstep.errors import UsageError

IMAGE_NAMES = ("image", "file_name", "path", "image_path", "file_path", "file", "image_name", "img")
CAPTION_NAMES = ("caption", "long_caption", "text", "captions", "prompt", "description", "title")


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
    """
    root, finder = tables[0].parent, _Finder(builder)
    names, captions, lengths = TextsWriter(), TextsWriter(), []
    builder.meter.total = len(tables)
    for table in tables:
        builder.watch(table)
        folders = [images] if images else [f"{table.parent}{x}" for x in ("", "/images", "/Images")]
        first, found = len(names), 0
        for name, caption in _pairs(table, columns, encoding):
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
    return names.columns("names") | captions.columns("captions"), suspects(lengths)


def _pairs(
    table: Path, columns: Sequence[Column], encoding: str | None
) -> Iterator[tuple[str, str]]:
    for line, (name, value) in read_table(table, columns, encoding):
        if not (name and isinstance(name, str)) or "\0" in name:
            raise UsageError(f"{table}, line {line}, has no picture's path, but {name!r}.")
        for caption in value if value and isinstance(value, list) else [value or ""]:
            if not isinstance(caption, str | int | float):
                raise UsageError(f"{table}, line {line}, has a caption that is not text: {caption}")
            yield name.strip().replace("\\", "/"), str(caption).encode(errors="replace").decode()


class _Finder:
    """Looks files up in their folders' listings, which an interrupted build keeps."""

    def __init__(self, builder: IndexBuilder) -> None:
        self._files = functools.cache(functools.partial(_files_in, builder))

    def find(self, folders: Sequence[str], name: str) -> tuple[str, int | None]:
        """Returns the file's path and size, or its expected path and None if it is missing."""
        for folder in folders:
            parent, base = posixpath.split(posixpath.join(folder, name))
            if found := self._files(parent).get(normalised_name(base)):
                return posixpath.join(parent, found[0]), found[1]
        return posixpath.join(folders[0], name), None


def _files_in(builder: IndexBuilder, parent: str) -> dict[str, tuple[str, int]]:
    if not (folder := Path(parent)).is_dir():
        builder.watch(folder)
        return {}
    _, names, sizes = indexed_listing(builder, folder)
    return {normalised_name(name): (name, size) for name, size in zip(names, sizes, strict=True)}
