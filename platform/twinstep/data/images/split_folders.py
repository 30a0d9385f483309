"""Tells the folders of splits from those of classes, by their names and by what they hold."""

import itertools
import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from twinstep import terminal
from twinstep.data.images.decoding import is_image
from twinstep.data.images.splits import is_plain_name
from twinstep.data.split_names import SplitName, is_only_a_split, split_named, splits_among_classes
from twinstep.data.tree import normalised_name, visible_entries
from twinstep.errors import listing

_ENTRIES_SEEN, _LEVELS_SEEN = 1000, 6


def splits_in(
    root: Path, folders: Sequence[str], classes: Collection[str] | None
) -> dict[str, SplitName]:
    """Returns those of `root`'s folders that are splits. It is empty if they are classes.

    `classes` holds any that the user has listed, and is None where folders are never classes.
    """
    named = {name: split for name in folders if (split := split_named(name))}
    if not named:
        return {}
    filled = [name for name in folders if holds_pictures(root / name)] or list(folders)
    if classes and _are_listed(root, filled, classes):
        return {}
    flat = {name for name in named if _is_flat(root / name)}
    others = [name for name in filled if name not in named]
    splits = splits_among_classes(folders)
    if not others:
        # `bullet_train` and `test_tube` name two splits, but nothing else speaks for that.
        plausible = not flat or any(map(is_only_a_split, filled))
        if plausible and len({named[name] for name in filled}) > 1:
            splits |= {name: named[name] for name in filled}
    if not splits:
        return {
            name: split
            for name, split in named.items()
            if is_only_a_split(name) and name not in flat and not _is_class(root / name, others)
        }
    plain = {split for name, split in splits.items() if is_plain_name(name)}
    train = [name for name, split in splits.items() if split == "train"]
    if "val" in plain or ("train" in plain and not others):
        return splits
    all_flat = flat >= splits.keys() & filled and bool(flat)
    if len(train) > 1 and "train" not in plain and (all_flat or len(train) == len(splits)):
        return {}  # These are parts or domains, as `trainA` and `trainB` are.
    return {} if all_flat and (not train or (others and classes is not None)) else splits


def warn_of_doubtful_classes(root: Path, classes: Iterable[str]) -> None:
    """Warns if some of the folders that are taken for classes may be meant as splits."""
    named = {name: split for name in classes if (split := split_named(name))}
    if len(set(named.values())) > 1 or any(
        is_only_a_split(name) or len(_subfolders(root / name)) > 1 for name in named
    ):
        terminal.warn(
            f"In {root}, {listing(named, 4)} may name splits, but each is trained on as a class. "
            "For splits, name their folders with dataset.root=… and dataset.val_root=… To confirm "
            "the classes, list them with dataset.classes=[…]."
        )


def splits_named_in(folders: Iterable[str]) -> list[str]:
    """Returns the names of splits in these relative paths of folders, if they name several."""
    parts = sorted({part for folder in folders for part in folder.split("/")})
    found = splits_among_classes([part for part in parts if split_named(part)])
    return list(found) if len(set(found.values())) > 1 else []


def holds_pictures(folder: Path, levels: int = _LEVELS_SEEN) -> bool:
    """Says whether a picture shows among the first entries of a folder, or of those below it."""
    if not os.access(folder, os.R_OK | os.X_OK):
        return False
    below = []
    for entry in itertools.islice(visible_entries(folder), _ENTRIES_SEEN):
        if entry.is_dir():
            below.append(Path(entry.path))
        elif is_image(entry.name):
            return True
    return levels > 1 and any(holds_pictures(each, levels - 1) for each in below)


def _are_listed(root: Path, folders: Sequence[str], classes: Collection[str]) -> bool:
    """Says whether these folders are the listed classes, and not splits that hold them."""
    listed = set(map(normalised_name, classes))
    if not listed.issuperset(map(normalised_name, folders)):
        return False
    inner = (_subfolders(root / name) for name in folders if split_named(name))
    return not any(each and each <= listed for each in inner)


def _is_class(folder: Path, others: Sequence[str]) -> bool:
    """Judges a lone `train` or `dev` that has only subfolders, beside `others` with pictures."""
    if split_named(folder.name) == "val" and not is_plain_name(folder.name):
        return bool(others)
    return len(others) > 1 and len(_subfolders(folder)) == 1 and not (folder / folder.name).is_dir()


def _is_flat(folder: Path) -> bool:
    return any(is_image(entry.name) for entry in visible_entries(folder))


def _subfolders(folder: Path) -> set[str]:
    if not folder.is_dir():
        return set()
    entries = itertools.islice(visible_entries(folder), _ENTRIES_SEEN)
    return {normalised_name(entry.name) for entry in entries if entry.is_dir()}
