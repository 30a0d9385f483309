"""Reads a dataset of Hugging Face's `datasets` library, from disk or by its name on the hub."""

import contextlib
import glob
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from PIL import Image

from twinstep import terminal
from twinstep.contracts.data import Data
from twinstep.contracts.settings import OPERATIONAL, DataPath, Folder, SettingError
from twinstep.data.images.captioned.listed import CAPTION_NAMES
from twinstep.data.images.decoding import MAX_FILE_BYTES, Damaged, read_bytes
from twinstep.data.images.layout import layout_of_folders
from twinstep.data.images.library_losses import report_further_captions, report_unloaded_files
from twinstep.data.images.settings import (
    CAPTION_BYTES,
    CaptionBytes,
    EncodedImages,
    check_present,
    with_test,
)
from twinstep.data.images.source import Split, Store
from twinstep.data.images.split_folders import holds_pictures
from twinstep.data.images.splits import class_names, label_numbers, role_of
from twinstep.data.images.transforms import Preprocessing
from twinstep.data.in_memory import fingerprint
from twinstep.data.index import evenly_spaced
from twinstep.data.released import format_1_rules, in_format_1
from twinstep.data.skipped import Skipped
from twinstep.data.split_names import report_splits
from twinstep.data.tables import column
from twinstep.errors import UsageError, import_extra, listing, suggest

_LABEL_NAMES = ("label", "labels", "fine_label", "class", "category")
_SAMPLED = 64


@dataclass(frozen=True, kw_only=True)
class HuggingFace(EncodedImages):
    root: DataPath | None = None
    """Names a folder that `save_to_disk` wrote, or any folder that `load_dataset` reads."""
    name: str | None = None
    """Names a dataset on the hub, as in `owner/name`. Give either this or `root`."""
    subset: str | None = None
    """Selects one of the dataset's configurations."""
    revision: str | None = None
    """Selects a commit or a tag on the hub."""
    train_split: str | None = None
    """Names the training split. The default is the one named like `train`, or the only one."""
    val_split: str | None = None
    """Names the held-out split.

    The default is `validation`, or else `test`, or else a seeded part of the training split.
    """
    test_as_val: bool = True
    """Evaluates on the test split if there is no validation split. It then cannot steer the run.

    With false, `val_fraction` of the training examples is held out instead.
    """
    image_column: str | None = None
    """Names the column of pictures. The default is the first column that holds pictures."""
    label_column: str | None = None
    """Names the column of labels. The default is one with a usual name such as `label`, if any."""
    caption_column: str | None = None
    """Names the column of captions.

    If there are no labels, the default is one with a usual name such as `caption` or `text`.
    """
    caption_bytes: CaptionBytes = CAPTION_BYTES
    """Sets the width of the batch's column `caption`. A longer caption counts as damaged."""
    cache: Annotated[Folder | None, OPERATIONAL] = None
    """Sets where `load_dataset` keeps its files. The default is the library's own cache."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.root) == bool(self.name):
            raise SettingError("root=FOLDER or dataset.name=OWNER/NAME is needed, but not both.")
        if self.root and self.revision:
            raise SettingError("revision has no effect on a folder.")
        if self.val_split and not self.test_as_val:
            raise SettingError("test_as_val has no effect beside dataset.val_split.")

    def check(self) -> None:
        if self.root:
            check_present("root", self.root)
        import_extra("datasets", "datasets")

    def open(self) -> Data:
        self.check()
        splits = self._load()
        if patterns := self._missed_splits(splits):
            splits = self._load(data_files=patterns)
        chosen = self._chosen(splits)
        image, label, caption = self._columns(self._where(chosen[0]), splits[chosen[0]])
        if not caption and self.changed("caption_bytes"):
            raise UsageError("dataset.caption_bytes needs dataset.caption_column=…")
        usable = dict(splits)
        while label and chosen[1:] and not self.val_split:
            if _labelled(self._where(name := chosen[1]), splits[name], label).any():
                break
            terminal.warn(
                f"The {self._where(name)} has no labels, only -1 or null, so its "
                f"{len(splits[name]):,} examples are not used for validation."
            )
            del usable[name]
            chosen = self._chosen(usable)
        tests = sorted((n for n in splits if role_of(n) == "test" and n != chosen[0]), key=len)
        self._report(splits, chosen, tests[:1], image)
        tables = {self._where(name): splits[name] for name in chosen}
        classes = _classes(tables, label) if label else ()

        def opened(where: str, table: Any) -> Split:
            store = Rows.of(where, table, image, caption)
            if caption:
                report_further_captions(where, store.table, caption)
            if not label:
                return Split(store, store.digest())
            rows, values = _label_values(where, table, label)
            labels = np.zeros(len(store), np.int32)
            labels[rows] = label_numbers(values, classes, f"The {where}")
            digest = store.digest() + fingerprint(labels)
            if len(rows) == len(store):
                return Split(store, digest, labels)
            terminal.warn(
                f"In {where}, skipped {len(store) - len(rows):,} row(s) whose label is -1 or null."
            )
            return Split(store, digest + fingerprint(rows), labels, rows)

        train, *val = (opened(*each) for each in tables.items())
        caption_bytes = self.caption_bytes if caption else None
        data = self.from_files(train, val[0] if val else None, classes, caption_bytes)
        test = (lambda: opened(self._where(tests[0]), splits[tests[0]])) if tests else None
        return with_test(data, test, any(name in tests for name in chosen[1:]))

    def _report(
        self, splits: Mapping[str, Any], chosen: Sequence[str], test: Sequence[str], image: str
    ) -> None:
        used = dict.fromkeys(test, "test") | dict(zip(chosen, ("train", "val"), strict=False))
        report_splits({f"the split {name}": split for name, split in used.items()})
        skipped = Skipped()
        for name in (each for each in splits if each not in used):
            skipped.add("further split(s)", f"{name} ({len(splits[name]):,} examples)")
        skipped.report(origin := str(self.root or self.name))
        if Path(origin).is_dir() and not _is_saved(origin):
            report_unloaded_files(Path(origin), splits.values(), image)

    def _where(self, split: str) -> str:
        return f"split {split} of {self.root or self.name}"

    def _load(self, **options: Any) -> Mapping[str, Any]:
        library, origin = import_extra("datasets", "datasets"), str(self.root or self.name)
        saved = _is_saved(origin)
        if saved and (name := self.changed("subset", "revision", "cache")):
            raise UsageError(f"dataset.{name} has no effect on the saved dataset {origin}.")
        try:
            if saved:
                loaded = library.load_from_disk(origin)
            else:
                options |= {"revision": self.revision, "cache_dir": self.cache}
                loaded = library.load_dataset(origin, self.subset, **options)
        except Exception as error:  # The library, Arrow and the network each raise their own kinds.
            raise UsageError(f"{origin} cannot be loaded: {error.__cause__ or error}") from None
        return loaded if isinstance(loaded, Mapping) else {"train": loaded}

    def _missed_splits(self, loaded: Mapping[str, Any]) -> dict[str, str]:
        """Returns patterns for folders such as `Train` and `Test`, if the library missed any."""
        if not self.root or not (root := Path(self.root)).is_dir() or _is_saved(self.root):
            return {}
        if {"train"} < {role_of(name) for name in loaded}:
            return {}
        try:
            with format_1_rules(False):
                layout = layout_of_folders(root, self.cache, ())
        except UsageError as error:
            terminal.warn(str(error))
            return {}
        named = {"train": layout.train, "validation": layout.val, "test": layout.test}
        folders = {
            split: paths[0].relative_to(root).as_posix()
            for split, paths in named.items()
            if paths and holds_pictures(paths[0])
        }
        if len(folders) < 2 or "train" not in folders:
            return {}
        card = root / "README.md"
        is_declared = self.subset or (card.is_file() and b"data_files" in card.read_bytes())
        if in_format_1() or is_declared or any(root.glob("metadata.*")):
            way = (
                "start anew with run.fresh=true"
                if in_format_1()
                else "name the folders train, val and test, or use dataset=captioned"
            )
            terminal.warn(
                f"The library does not take {listing(folders.values())} in {root} for splits, and "
                f"may train on all of them. To keep them apart, {way}."
            )
            return {}
        return {split: f"{glob.escape(folder)}/**" for split, folder in folders.items()}

    def _chosen(self, splits: Mapping[str, Any]) -> list[str]:
        """Names the training split, and then any held-out one."""
        origin, roles = self.root or self.name, {role_of(name): name for name in splits}
        named = [name for name in splits if role_of(name) == "train"]
        only = list(splits) if len(splits) == 1 else named if len(named) == 1 else ["train"]
        train = self.train_split or only[0]
        if not in_format_1():  # Of `validation` and `validation_hard`, the plainer name is meant.
            roles = {role_of(name): name for name in sorted(splits, key=len, reverse=True)}
        val = (
            self.val_split or roles.get("val") or (roles.get("test") if self.test_as_val else None)
        )
        if train == self.val_split:
            raise UsageError(f"dataset.val_split={val} is also the training split.")
        chosen = {"train_split": train} | ({"val_split": val} if val and val != train else {})
        for key, name in chosen.items():
            if name not in splits or not len(splits[name]):
                hint = suggest(name, (each for each in splits if len(splits[each])))
                raise UsageError(f"dataset.{key}={name}: {origin} has no such examples. {hint}")
        return list(chosen.values())

    def _columns(self, where: str, table: Any) -> tuple[str, str | None, str | None]:
        header = table.column_names

        def find(key: str, usual: tuple[str, ...], needed: bool = False) -> Any:
            wanted = column(f"dataset.{key}", getattr(self, key), usual)
            if (at := wanted.find(header)) is None and (needed or getattr(self, key)):
                raise wanted.absent(f"The {where}", header)
            return None if at is None else header[at]

        kind = import_extra("datasets", "datasets").Image
        pictures = tuple(name for name in header if isinstance(table.features[name], kind))
        if (image := find("image_column", pictures or ("image",), needed=True)) not in pictures:
            raise UsageError(f"The column {image} of {where} is not of the type datasets.Image.")
        label = find("label_column", _LABEL_NAMES)
        return image, label, find("caption_column", () if label else CAPTION_NAMES)


@dataclass(frozen=True)
class Rows(Store):
    where: str
    table: Any
    """Holds the split in Arrow format, so that the library decodes nothing."""
    image_column: str
    caption_column: str | None

    @classmethod
    def of(cls, where: str, table: Any, image: str, caption: str | None) -> "Rows":
        return cls(where, _select(where, table, *filter(None, (image, caption))), image, caption)

    def __len__(self) -> int:
        return len(self.table)

    def name(self, row: int) -> str:
        path = (self._cell(row, self.image_column) or {}).get("path")
        return f"Row {row} of {self.where}" + (f" ({path})" if path else "")

    def image(self, row: int, target: Preprocessing) -> Image.Image:
        return target.decode(self._content(row))

    def caption(self, row: int) -> str:
        value = self.caption_column and self._cell(row, self.caption_column)
        return str((value[0] if value and isinstance(value, list) else value) or "")

    def digest(self) -> str:
        """Hashes a sample of the rows. The library's own fingerprint changes when files move."""
        checksums = [len(self)]
        for row in evenly_spaced(len(self), _SAMPLED):
            with contextlib.suppress(Damaged):
                checksums.append(zlib.crc32(self._content(row) + self.caption(row).encode()))
        return fingerprint(np.array(checksums))

    def _cell(self, row: int, name: str) -> Any:
        return self.table[row][name][0].as_py()

    def _content(self, row: int) -> bytes:
        cell = self._cell(row, self.image_column) or {}
        if not (cell.get("bytes") or cell.get("path")):
            raise Damaged("has no picture")
        return cell["bytes"] or _read_path(cell["path"])


def _is_saved(origin: str) -> bool:
    return any(Path(origin, name).exists() for name in ("state.json", "dataset_dict.json"))


def _read_path(path: str) -> bytes:
    if "://" not in path:
        return read_bytes(Path(path))
    # The path names a member of an archive that the library fetched: zip://a.jpg::/cache/b.zip.
    from datasets.utils.file_utils import xopen

    try:
        with xopen(path, "rb") as file:
            return bytes(file.read(MAX_FILE_BYTES))
    except Exception as error:  # Each file system raises its own kinds.
        raise UsageError(f"{path} cannot be read: {error}") from None


def _select(where: str, table: Any, *names: str) -> Any:
    if absent := [name for name in names if name not in table.column_names]:
        raise UsageError(f"The {where} has no column {absent[0]}.")
    return table.select_columns(list(names)).with_format("arrow")


def _labelled(where: str, table: Any, name: str) -> np.ndarray:
    """Says which rows have a label. The library marks a hidden one as -1, or as null."""
    if name not in table.column_names:
        return np.zeros(len(table), bool)
    values = _select(where, table, name)[:][name]
    if values.type.num_fields:
        raise UsageError(f"The column {name} of {where} should hold one label in every row.")
    known = np.array([each not in (None, -1) for each in values.to_pylist()], bool)
    # Among plain numbers, -1 may be a class, which is refused later and not skipped.
    if hasattr(table.features[name], "names") or not known.any():
        return known
    return np.array(values.is_valid())


def _label_values(where: str, table: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows that have a label, and their labels."""
    if not len(rows := np.flatnonzero(_labelled(where, table, name))):
        raise UsageError(
            f"The {where} has no labels in the column {name}, only -1 or null, so it can be "
            "neither trained on nor scored. Choose another split."
        )
    labels = np.array(_select(where, table, name)[:][name].take(rows).to_pylist())
    # Splits may number their classes differently, so they are matched by name.
    if names := getattr(table.features[name], "names", None):
        labels = np.array(names)[label_numbers(labels, names, f"The {where}")]
    return rows, labels


def _classes(tables: Mapping[str, Any], name: str) -> Sequence[str]:
    declared = getattr(next(iter(tables.values())).features[name], "names", ())
    return declared or class_names([_label_values(*each, name)[1] for each in tables.items()], ())
