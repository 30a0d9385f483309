"""Decides which examples are held out, and which number each class has."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from twinstep.contracts.draws import random_bits, stable_hash
from twinstep.data import split_names
from twinstep.data.images.decoding import is_image
from twinstep.data.images.source import Split
from twinstep.data.released import in_format_1
from twinstep.data.tree import normalised_name, visible_entries
from twinstep.errors import UsageError, listing, suggest

UNLABELLED = ("unlabelled",)
MAX_CLASSES = 1_000_000
_ROLES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing", "t10k"),
}
"""Holds the fewer names that runs of format 1 know."""


def words(name: str) -> list[str]:
    return re.findall(r"t10k|[a-z]+", name.lower()) if in_format_1() else split_names.words(name)


def role_of(name: str) -> str | None:
    """Returns "train", "val" or "test" for a name such as `val-0003.tar` or `x_train`, or None."""
    if not in_format_1():
        return split_names.split_named(name)
    return next((role for role, names in _ROLES.items() if set(names) & set(words(name))), None)


def is_plain_name(name: str) -> bool:
    """Says whether a name is just `train`, `val` or the like, which outranks `trainval`."""
    return any(name.lower() in names for names in _ROLES.values())


def is_test_folder(path: Path | None) -> bool:
    return path is not None and split_names.split_named(path.name) == "test"


def folder_of_tests(root: Path, train: Path) -> Path | None:
    """Returns the folder of test examples beside `train`, if there is one."""
    return next(iter(_folders_for("test", root)), None) if train != root else None


def split_folders(root: Path) -> tuple[Path, Path | None]:
    """Returns the training folder and any held-out one, as runs of format 1 find them."""
    train, val = _folder_for("train", root), _folder_for("val", root)
    if not train:
        if val:
            raise UsageError(f"{root} has the folder {val.name}, but no folder train beside it.")
        return root, None
    if not val and any(is_image(entry.name) for entry in visible_entries(train)):
        beside = (entry.name for entry in visible_entries(root) if entry.is_dir())
        if not all(map(role_of, beside)):
            return root, None  # Here `train` is a class, beside others such as `bus` and `boat`.
    return train, val


def _folders_for(role: str, root: Path) -> list[Path]:
    # Listing the root would take long where it holds a million pictures.
    spellings = (case(name) for name in _ROLES[role] for case in (str, str.title, str.upper))
    found = {path.stat().st_ino: path for name in spellings if (path := root / name).is_dir()}
    return list(found.values())


def _folder_for(role: str, root: Path) -> Path | None:
    if len(found := _folders_for(role, root)) > 1:
        names = listing(path.name for path in found)
        raise UsageError(f"{root} has several folders for one split: {names}. Keep one.")
    return next(iter(found), None)


def hold_out(
    whole: Split, fraction: float, seed: int, ids: np.ndarray | None = None
) -> tuple[Split, Split | None]:
    """Splits off `fraction` of each class, but leaves every class at least one training example.

    Rows that are equal in `ids` count as one, with the class of the first, and stay together.
    """
    rows = np.arange(len(whole.store)) if whole.rows is None else whole.rows
    labels = np.zeros(len(rows), np.int32) if whole.labels is None else whole.labels[rows]
    item_of = np.arange(len(rows))
    if ids is not None:
        # Items are numbered as they appear, since the ids of files change when they are copied.
        _, firsts, inverse = np.unique(ids, return_index=True, return_inverse=True)
        firsts, item_of = np.unique(firsts[inverse], return_inverse=True)
        labels = labels[firsts]
    size = len(labels)
    counts = np.bincount(labels)
    wanted = np.ceil(np.round(counts * fraction, 6)).astype(int)
    if not (taken := np.minimum(wanted, np.maximum(counts - 1, 0))).any():
        return whole, None
    lots = random_bits(np.array([stable_hash("held out", seed)], np.uint64), np.arange(size))
    lots = labels.astype(np.uint64) << np.uint64(44) | lots >> np.uint64(20)
    first_kept = np.sort(lots)[np.minimum(np.cumsum(counts) - counts + taken, size - 1)]
    held = (lots < first_kept[labels])[item_of]
    train, val = (replace(whole, rows=rows[x].astype(np.int32)) for x in (~held, held))
    return train, val


def numbered(names: Iterable[str], classes: Sequence[str], where: object) -> np.ndarray:
    numbers = {normalised_name(name): number for number, name in enumerate(classes)}
    try:
        return np.array([numbers[normalised_name(name)] for name in names], np.int32)
    except KeyError as error:
        raise UsageError(
            f"{where} has the unknown class {error}. {suggest(error.args[0], classes)} "
            "Classes are those of the training data, unless dataset.classes=[…] lists them."
        ) from None


def class_names(labels: Sequence[np.ndarray], given: Sequence[str]) -> Sequence[str]:
    """Returns `given`, or else derives the class names from the labels of all splits.

    The first of `labels` belongs to the training split.
    """
    if given:
        return given
    if labels[0].dtype.kind in "US":
        return sorted({normalised_name(name) for name in np.unique(labels[0]).astype(str).tolist()})
    highest = max(np.nan_to_num(each).max(initial=0) for each in labels)
    return [str(number) for number in range(int(min(highest + 1, MAX_CLASSES)))]


def label_numbers(labels: np.ndarray, classes: Sequence[str], where: object) -> np.ndarray:
    if labels.dtype.kind in "US":
        names, inverse = np.unique(labels, return_inverse=True)
        return numbered(names.astype(str).tolist(), classes, where)[inverse]
    if not (known := np.isin(labels, np.arange(len(classes)))).all():
        row = int(known.argmin())
        raise UsageError(
            f"{where} has the unknown class {labels[row]} in row {row}. "
            f"Labels must be names, or whole numbers from 0 to {len(classes) - 1}."
        )
    return labels.astype(np.int32)
