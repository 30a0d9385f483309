"""Detects the format of a captioned dataset, and opens it."""

import glob
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import numpy as np

from twinstep import terminal
from twinstep.config.validation import is_url
from twinstep.contracts.data import Data
from twinstep.contracts.draws import Draws
from twinstep.contracts.settings import (
    OPERATIONAL,
    Count,
    DataPath,
    Fraction,
    Positive,
    SettingError,
    Within,
)
from twinstep.data import remote, tables
from twinstep.data.images.captioned import coco, places
from twinstep.data.images.captioned.fields import Fields
from twinstep.data.images.captioned.listed import (
    CAPTION_NAMES,
    IMAGE_NAMES,
    Listed,
    index_tables,
    report_unused,
)
from twinstep.data.images.captioned.row_splits import parted, warn_of_pooled_splits
from twinstep.data.images.captioned.shards import Shards, index_shards
from twinstep.data.images.captioned.siblings import Siblings, index_siblings
from twinstep.data.images.captioned.strays import SUFFIXES, files_below, report_strays
from twinstep.data.images.captioned.streaming import open_without_index
from twinstep.data.images.captioned.text import Excerpt, shared_encoding
from twinstep.data.images.layout import Layout, layout_of_files, layout_of_folders
from twinstep.data.images.settings import (
    CAPTION_BYTES,
    CaptionBytes,
    EncodedImages,
    check_encoding,
    check_present,
    with_test,
)
from twinstep.data.images.source import ImageSource, Split, Store
from twinstep.data.images.split_folders import holds_pictures
from twinstep.data.images.splits import is_test_folder, role_of
from twinstep.data.index import Index, IndexBuilder, IndexContents, indexed
from twinstep.data.released import in_format_1
from twinstep.data.skipped import Skipped
from twinstep.data.split_names import SPLITS, is_only_a_split, split_named
from twinstep.data.tree import normalised_name, visible_entries
from twinstep.errors import UsageError, listing

MOST_INDEXED_SHARDS, MOST_INDEXED_BYTES = 10_000, 2**42
"""Limits the shards that are indexed without a warning."""
_LOOKING = "Looking for shards and tables in"
_NOTES = 2
"""Versions the notes of the indexes, so that one that lacks some is built again."""


@dataclass(frozen=True, kw_only=True)
class Captioned(EncodedImages):
    root: DataPath
    """Names a folder, a table, COCO's captions, a tar shard, or several by a pattern.

    A pattern is like `train-{000..127}.tar` or `*.tar`. Shards may be at an `s3://`, `gs://` or
    `hf://` URL.
    """
    val_root: DataPath | None = None
    """Names the held-out examples, in the same forms as `root`.

    It is not needed if they are in `root`, under a name with `val` in it.
    """
    format: Literal["auto", "shards", "table", "txt"] = "auto"
    """Sets what to look for in a folder. `auto` takes the first of the three that is there."""
    image_column: str | None = None
    """Names a table's column of paths, unless it has a usual name like `image` or `file_name`.

    In shards it names the picture's field, such as `left.png`, if a sample has several.
    """
    caption_column: str | None = None
    """Names a table's column of captions, unless it has a usual name like `caption` or `text`.

    In shards it names the caption's field, such as `en.txt`, or an entry of the `.json` member.
    """
    images: DataPath | None = None
    """Names the folder where a table's paths start.

    By default the table's own folder is tried, and then `images` in that folder.
    """
    first_line: bool = False
    """Takes only the first line of a .txt caption."""
    encoding: str | None = None
    """Names the captions' encoding, such as `cp1252`. By default it is detected for each file."""
    caption_bytes: CaptionBytes = CAPTION_BYTES
    """Sets the width of the batch's column `caption`. A longer caption counts as damaged."""
    crop_area: tuple[Fraction, Fraction] | None = (0.9, 1.0)
    """Bounds the share of the picture that a random crop covers. Null takes the centre crop."""
    flip: bool = False
    """Mirrors half of the training pictures, although their captions may mention left and right."""
    stream: bool | None = None
    """Reads shards in order, without an index. By default, those at a URL are streamed."""
    lanes: Positive = 32
    """Limits how many shards a stream reads at once, over all ranks. A batch draws on them all."""
    shuffle_mb: Annotated[int, Within(1, 4096)] = 4
    """Sets how many MiB of a shard each lane of a stream shuffles at a time."""
    retries: Annotated[Count, OPERATIONAL] = remote.RETRIES
    """Sets how often a failed request for a part of a remote shard is repeated."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_encoding(self.encoding)
        if not self.streams and (idle := self.changed("lanes", "shuffle_mb")):
            raise SettingError(f"{idle} has no effect without dataset.stream=true.")
        if self._has_no_index and self.format not in ("auto", "shards"):
            raise SettingError(f"format={self.format} cannot be streamed or read from a URL.")
        if self._has_no_index and self.images:
            raise SettingError("images has no effect on captions in shards.")
        if not self._has_no_index and is_url(self.val_root or ""):
            raise SettingError("val_root is a URL, which needs dataset.stream=true.")
        if not self._has_no_index and self.changed("retries"):
            raise SettingError("retries has no effect on files that are not at a URL.")

    @property
    def streams(self) -> bool:
        return is_url(self.root) if self.stream is None else self.stream

    @property
    def _has_no_index(self) -> bool:
        return self.streams or is_url(self.root)

    @property
    def fields(self) -> Fields:
        names = self.image_column, self.caption_column
        only_stems = in_format_1() and not (self._has_no_index or any(names))
        return Fields(*names, self.first_line, self.encoding, only_stems)

    def check(self) -> None:
        for key, root in {"root": self.root, "val_root": self.val_root}.items():
            if root and self._has_no_index:
                places.check_present(key, root)
            elif root:
                _expanded(key, root)
        if self.images:
            check_present("images", self.images)

    def open(self) -> Data:
        if self._has_no_index:
            return open_without_index(self)
        layout = self._layout("root", self.root)
        train, val = layout.train, layout.val
        if self.val_root:
            others = self._layout("val_root", self.val_root)
            val = others.val or others.train
            if not in_format_1():
                held_out = {path.resolve() for path in val}
                train = [path for path in train if path.resolve() not in held_out] or train
        layout.report(Path(self.root), val)
        splits = [train, val] if val else [train]
        self._check_settings_apply({self._form(paths) for paths in splits})
        if (root := Path(self.root)).is_dir() and not train[0].is_dir():
            known = [*train, *val, *layout.val, *self._within(layout.test), *layout.left_out]
            report_strays(root, known, self.format, self.cache)
        undecoded: list[Excerpt] = []
        opened = [self._open(paths, undecoded) for paths in splits]
        report_unused(self.root, (index for _, index in opened))
        whole, index = opened[0]
        parts = [whole, opened[1][0] if val else None, None]
        # A table such as `train.csv` may rightly draw on the folders of several splits.
        is_named = val or layout.test or any(split_named(path.name) for path in train)
        is_random = in_format_1() or self.changed("val_fraction", "split_seed")
        if index.notes.get("rows are split") and not (is_named or is_random):
            parts = parted(whole, index)
        else:
            warn_of_pooled_splits(self.root, index)
        data = self.from_files(parts[0] or whole, parts[1], (), self.caption_bytes)
        # What the index shows to be wrong should stop a run now, not hours into it.
        assert isinstance(data.train, ImageSource)
        for split, index in opened:
            rows = np.array(index.notes["suspects"])
            replace(data.train, split=split).read(rows, Draws(0, "eval", 0, rows))
        on_test = any(_is_test(path, train[0]) for path in val)

        def test() -> Split:
            return parts[2] or self._open(self._within(layout.test), undecoded)[0]

        return with_test(data, test if layout.test or parts[2] else None, on_test)

    def _layout(self, key: str, root: str) -> Layout:
        """Returns each split's paths: shards, tables, or a folder of siblings."""
        paths = _expanded(key, root)
        if not paths[0].is_dir():
            is_glob = len(paths) > 1 and key == "root" and not in_format_1()
            if is_glob and len({path.parent for path in paths}) > 1:  # Folders may name the splits.
                named = places.splits_of([str(path) for path in paths])
                return Layout(*([p for p in paths if named[str(p)] == s] for s in (*SPLITS, None)))
            return layout_of_files(paths) if is_glob else Layout(paths)
        found = self._files_in(paths[0])
        if not (found or in_format_1()) and self.format in ("auto", "table"):
            found = coco.caption_files(paths[0])
        if found:
            layout = layout_of_files(found)
            return layout if in_format_1() or key != "root" else self._completed(layout, paths[0])
        folders = layout_of_folders(paths[0], self.cache)
        return replace(folders, train=self._within(folders.train), val=self._within(folders.val))

    def _completed(self, layout: Layout, root: Path) -> Layout:
        """Adds the shards or tables in a folder such as `val` to the training files beside it."""
        tops = {name.split("/")[0] for name in files_below(root, self.format, self.cache)}
        folders = sorted(name for name in tops if is_only_a_split(name) and (root / name).is_dir())
        named = {split_named(name): self._files_in(root / name) for name in reversed(folders)}
        if "train" in named:
            return layout
        val, test = layout.val or named.get("val", []), layout.test or named.get("test", [])
        return replace(layout, val=val, test=test)

    def _within(self, paths: list[Path]) -> list[Path]:
        """Replaces a split's folder with the shards or tables in it, if it has any."""
        return (self._files_in(paths[0]) or paths) if paths and paths[0].is_dir() else paths

    def _files_in(self, folder: Path) -> list[Path]:
        if self.format == "txt":
            return []
        # Even listing takes long where the pictures lie in the same folder.
        found = indexed(self.cache, folder, partial(_look, folder), "forms", task=_LOOKING).notes
        names = found["shards"] or found["table"] if self.format == "auto" else found[self.format]
        return [folder / name for name in names]

    def _form(self, paths: Sequence[Path]) -> str:
        is_shard = paths[0].name.lower().endswith(SUFFIXES["shards"])
        form = "txt" if paths[0].is_dir() else "shards" if is_shard else "table"
        if self.format not in ("auto", form):
            raise UsageError(f"dataset.format={self.format}, but {paths[0]} has no such files.")
        return form

    def _check_settings_apply(self, forms: set[str]) -> None:
        idle = [] if "table" in forms else ["images"]
        idle += ["image_column", "caption_column"] if forms == {"txt"} else []
        idle += [] if "shards" in forms else ["stream"]
        if name := self.changed(*idle, *([] if forms - {"table"} else ["first_line"])):
            raise UsageError(f"dataset.{name} has no effect on captions in {listing(forms)}.")

    def _open(self, paths: Sequence[Path], undecoded: list[Excerpt]) -> tuple[Split, Index]:
        """Opens a split. `undecoded` gathers the captions of all splits that are not UTF-8."""
        first, form = paths[0], self._form(paths)
        store: Store

        def guess(index: Index) -> str | None:
            undecoded[:0] = (own := index.notes["excerpts"])
            return shared_encoding(undecoded) if own and not self.encoding else None

        if form == "txt":
            scan = partial(index_siblings, first)
            try:
                index = indexed(self.cache, first, scan, "siblings", _NOTES)
            except UsageError:
                self._check_for_deeper_shards(first)
                raise
            names, captions = index.texts("names"), index.texts("captions")
            store = Siblings(first, names, captions, self.first_line, self.encoding, guess(index))
        elif form == "shards":
            self._warn_of_size(paths)
            fields = self.fields
            settings: tuple[object, ...] = *paths, fields.image, fields.caption, fields.only_stems
            build = partial(index_shards, paths, fields)
            index = indexed(self.cache, first.parent, build, *settings, _NOTES, splits=True)
            Skipped(index.notes["left out"]).report(first.parent)
            fields = replace(fields, shared_encoding=guess(index))
            spans, in_json = index.columns["spans"], index.columns["in_json"]
            store = Shards(paths, index.notes["ends"], index.texts("names"), spans, fields, in_json)
        else:
            columns = [
                tables.column("dataset.image_column", self.image_column, IMAGE_NAMES),
                tables.column("dataset.caption_column", self.caption_column, CAPTION_NAMES),
            ]
            build = partial(index_tables, paths, columns, self.images, encoding=self.encoding)
            settings = "tables", *paths, columns, self.images, self.encoding
            index = indexed(self.cache, first, build, *settings, _NOTES)
            store = Listed(first.parent, index.texts("names"), index.texts("captions"))
        return Split(store, index.digest), index

    def _check_for_deeper_shards(self, folder: Path) -> None:
        if not holds_pictures(folder) and (found := files_below(folder, "shards", self.cache)):
            pattern = folder / ("*/" * found[0].count("/") + "*.tar")
            raise UsageError(
                f"{folder} holds no pictures, but shards such as {found[0]}. Name them with a "
                f"pattern, as in \"dataset.root='{pattern}'\", and held-out ones in "
                "dataset.val_root."
            )

    def _warn_of_size(self, paths: Sequence[Path]) -> None:
        if self.stream is False or in_format_1():
            return
        size = sum(path.stat().st_size for path in paths if path.exists())
        if len(paths) > MOST_INDEXED_SHARDS or size > MOST_INDEXED_BYTES:
            terminal.warn(
                f"{paths[0].parent} has {len(paths):,} shards of {size / 2**30:,.0f} GiB, whose "
                "index MAY TAKE HOURS and gigabytes. Add dataset.stream=true to train without "
                "one, or dataset.stream=false to silence this."
            )


def _is_test(path: Path, train: Path) -> bool:
    if path.is_dir():
        return is_test_folder(path)
    return role_of(path.stem) == "test" or (
        path.parent != train.parent and is_test_folder(path.parent)
    )


def _look(folder: Path, builder: IndexBuilder) -> IndexContents:
    builder.watch(folder)
    names = sorted(
        (entry.name for entry in visible_entries(folder) if not entry.is_dir()), key=normalised_name
    )
    builder.meter.tick(len(names))
    return {}, {form: [n for n in names if n.lower().endswith(x)] for form, x in SUFFIXES.items()}


def _expanded(key: str, pattern: str) -> list[Path]:
    if not re.search(r"[{*?]", pattern) or Path(pattern).exists():
        check_present(key, pattern)
        return [Path(pattern)]
    paths = []
    for name in places.names_in_braces(key, pattern):
        found = [name] if Path(name).exists() else sorted(glob.glob(name))  # noqa: PTH207
        if not (files := [Path(each) for each in found if Path(each).is_file()]):
            raise UsageError(f"dataset.{key}={pattern} names {name}, but there is no such file.")
        paths += files
    return list(dict.fromkeys(paths))
