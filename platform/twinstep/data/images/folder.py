"""Reads pictures laid out as `ROOT/{train,val}/<class>/*`, `ROOT/<class>/*` or just `ROOT/*`."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from twinstep import terminal
from twinstep.contracts.data import Data
from twinstep.contracts.settings import DataPath
from twinstep.data.columns import TextsWriter
from twinstep.data.images.files import SAMPLED, Files, sample, scan
from twinstep.data.images.layout import layout_of_folders
from twinstep.data.images.settings import EncodedImages, check_present, with_test
from twinstep.data.images.source import Split
from twinstep.data.images.split_folders import warn_of_doubtful_classes
from twinstep.data.images.splits import is_test_folder, numbered
from twinstep.data.index import Index, IndexBuilder, IndexContents, evenly_spaced, indexed
from twinstep.data.released import in_format_1
from twinstep.data.skipped import Skipped
from twinstep.data.split_names import splits_among_classes
from twinstep.data.tree import normalised_name
from twinstep.errors import UsageError, listing

_NO_CLASS = ""


@dataclass(frozen=True, kw_only=True)
class ImageFolder(EncodedImages):
    """Reads a folder of pictures, in which each subfolder is a class.

    The layout is `ROOT/{train,val,test}/<class>/*`, `ROOT/<class>/*`, or `ROOT/*` for pictures
    without labels. Batches have the columns `image` and `label`.
    """

    root: DataPath
    """Names the folder of pictures."""
    val_root: DataPath | None = None
    """Names the folder of held-out pictures, unless `root` has one with a name like `val`."""
    classes: tuple[str, ...] = ()
    """Lists the class names, in the order of their labels.

    By default they are the names of the training folders, sorted.
    """

    def check(self) -> None:
        """Raises `UsageError` unless `root`, and `val_root` if given, is a folder with content."""
        for name, value in (("root", self.root), ("val_root", self.val_root)):
            if value:
                check_present(name, value)
                if not Path(value).is_dir():
                    raise UsageError(f"dataset.{name}={value} should be a folder. Unpack it first.")

    def open(self) -> Data:
        """Indexes the folders, or reuses their cached indexes, and returns the splits and facts."""
        self.check()
        layout = layout_of_folders(Path(self.root), self.cache, self.classes)
        held = [Path(self.val_root)] if self.val_root else layout.val
        layout.report(Path(self.root), held)
        train, val, tests = (next(iter(each), None) for each in (layout.train, held, layout.test))
        assert train
        index = self._index(train)
        classes = self.classes or _classes(train, index)
        if train == Path(self.root) and not (self.classes or val or in_format_1()):
            warn_of_doubtful_classes(train, classes)
        held_out = _split(val, self._index(val), classes) if val else None
        data = self.from_files(_split(train, index, classes, held_out=False), held_out, classes)
        test = (lambda: _split(tests, self._index(tests), classes)) if tests else None
        return with_test(data, test, is_test_folder(val))

    def _index(self, folder: Path) -> Index:
        index = indexed(self.cache, folder, functools.partial(_build, folder), "class folders")
        Skipped(index.notes["skipped"]).report(folder)
        if inner := index.notes["inner splits"]:
            terminal.warn(
                f"The classes in {folder} have folders such as {listing(inner, 3)}, which are not "
                "kept apart. To make them splits, lay the pictures out as <split>/<class>/*."
            )
        return index


def _build(root: Path, builder: IndexBuilder) -> IndexContents:
    names, counts, loose = TextsWriter(), Counter[str](), []
    skipped, inner = Skipped(), set()
    for prefix, pictures, _ in scan(builder, root, skipped):
        if prefix.count("/") == 2:
            inner.add(prefix.split("/")[1])
        if not prefix:
            loose = pictures
            continue
        counts[prefix.partition("/")[0]] += len(pictures)
        for name in pictures:
            names.append(prefix + name)
    if not names:
        counts = Counter({_NO_CLASS: len(loose)})
        for name in loose:
            names.append(name)
    elif len(loose) > len(names):
        raise UsageError(
            f"{root} has {len(loose)} pictures of its own and {len(names)} in the class folders "
            f"{listing(counts)}. Put all of them in class folders, or none."
        )
    else:
        for name in loose:
            skipped.add("picture(s) in no class folder", name)
    sample(builder, (root / names[row] for row in evenly_spaced(len(names), SAMPLED)))
    splits = splits_among_classes(sorted(inner))
    notes = {"counts": counts, "skipped": skipped.notes}
    return names.columns("names"), notes | {"inner splits": list(splits) * (len(splits) > 1)}


def _classes(folder: Path, index: Index) -> list[str]:
    counts = index.notes["counts"]
    if empty := [folder / name for name, count in counts.items() if not count]:
        raise UsageError(
            f"There are no pictures in {listing(empty)}. Remove an empty class folder, or list "
            "the classes with dataset.classes=[…]."
        )
    # Bytes that are not UTF-8 could not be stored with the run.
    if odd := [name for name in counts if name != name.encode(errors="replace").decode()]:
        raise UsageError(f"{folder} has a class folder whose name is not UTF-8: {odd[0]!a}.")
    return sorted({normalised_name(name) for name in counts} - {_NO_CLASS})


def _split(folder: Path, index: Index, classes: Sequence[str], held_out: bool = True) -> Split:
    counts = {name: count for name, count in index.notes["counts"].items() if count}
    store = Files(folder, index.texts("names"))
    if _NO_CLASS not in counts:
        labels = numbered(counts, classes, folder).repeat(list(counts.values()))
        return Split(store, index.digest, labels)
    if classes and not held_out:
        raise UsageError(
            f"{folder} has no class folders. Sort its pictures into {listing(classes, 3)}."
        )
    return Split(store, index.digest)
