"""Reads a dataset of Hugging Face's `datasets` library, from disk or by its name on the hub."""

import contextlib
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from PIL import Image

from twinstep.contracts.data import Data
from twinstep.contracts.settings import OPERATIONAL, DataPath, Folder, SettingError
from twinstep.data.images.captioned.listed import CAPTION_NAMES
from twinstep.data.images.decoding import MAX_FILE_BYTES, Damaged, read_bytes
from twinstep.data.images.settings import (
    CAPTION_BYTES,
    CaptionBytes,
    EncodedImages,
    check_present,
    with_test,
)
from twinstep.data.images.source import Split, Store
from twinstep.data.images.splits import class_names, label_numbers, role_of
from twinstep.data.images.transforms import Preprocessing
from twinstep.data.in_memory import fingerprint
from twinstep.data.index import evenly_spaced
from twinstep.data.tables import column
from twinstep.errors import UsageError, import_extra, suggest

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
    """Names the training split. The default is `train`, or the only split."""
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
        tables = {self._where(name): splits[name] for name in self._chosen(splits)}
        image, label, caption = self._columns(*next(iter(tables.items())))
        if not caption and self.changed("caption_bytes"):
            raise UsageError("dataset.caption_bytes needs dataset.caption_column=…")
        stores = [Rows.of(where, table, image, caption) for where, table in tables.items()]
        classes, labels = _labels(tables, label) if label else ((), [None] * len(tables))
        train, *val = (
            Split(store, store.digest() + ("" if each is None else fingerprint(each)), each)
            for store, each in zip(stores, labels, strict=True)
        )
        caption_bytes = self.caption_bytes if caption else None
        data = self.from_files(train, val[0] if val else None, classes, caption_bytes)
        trained, *held_out = self._chosen(splits)
        tests = sorted((n for n in splits if role_of(n) == "test" and n != trained), key=len)

        def test() -> Split:
            where, table = self._where(tests[0]), splits[tests[0]]
            store, place = Rows.of(where, table, image, caption), f"The {where}"
            known = (
                label_numbers(_label_values(where, table, label), classes, place) if label else None
            )
            return Split(store, store.digest(), known)

        return with_test(data, test if tests else None, any(n in tests for n in held_out))

    def _where(self, split: str) -> str:
        return f"split {split} of {self.root or self.name}"

    def _load(self) -> Mapping[str, Any]:
        library, origin = import_extra("datasets", "datasets"), str(self.root or self.name)
        saved = any(Path(origin, name).exists() for name in ("state.json", "dataset_dict.json"))
        if saved and (name := self.changed("subset", "revision", "cache")):
            raise UsageError(f"dataset.{name} has no effect on the saved dataset {origin}.")
        try:
            if saved:
                loaded = library.load_from_disk(origin)
            else:
                options = {"revision": self.revision, "cache_dir": self.cache}
                loaded = library.load_dataset(origin, self.subset, **options)
        except Exception as error:  # The library, Arrow and the network each raise their own kinds.
            raise UsageError(f"{origin} cannot be loaded: {error.__cause__ or error}") from None
        return loaded if isinstance(loaded, Mapping) else {"train": loaded}

    def _chosen(self, splits: Mapping[str, Any]) -> list[str]:
        """Names the training split, and then any held-out one."""
        origin, roles = self.root or self.name, {role_of(name): name for name in splits}
        train = self.train_split or (next(iter(splits)) if len(splits) == 1 else "train")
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


def _label_values(where: str, table: Any, name: str) -> np.ndarray:
    values = _select(where, table, name)[:][name]
    if values.null_count or values.type.num_fields:
        raise UsageError(f"The column {name} of {where} should hold one label in every row.")
    labels = np.array(values.to_pylist())
    # Splits may number their classes differently, so they are matched by name.
    if names := getattr(table.features[name], "names", None):
        return np.array(names)[label_numbers(labels, names, f"The {where}")]
    return labels


def _labels(tables: Mapping[str, Any], name: str) -> tuple[Any, list[Any]]:
    """Returns the class names, and each split's labels."""
    columns = {f"The {where}": _label_values(where, each, name) for where, each in tables.items()}
    declared = getattr(next(iter(tables.values())).features[name], "names", ())
    classes = class_names(list(columns.values()), declared)
    return classes, [label_numbers(labels, classes, place) for place, labels in columns.items()]
