"""Finds the folders or the files of each split under a dataset's root."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path

from twinstep import terminal
from twinstep.data.images.decoding import is_image
from twinstep.data.images.split_folders import holds_pictures, splits_in
from twinstep.data.images.splits import (
    folder_of_tests,
    is_plain_name,
    role_of,
    split_folders,
    words,
)
from twinstep.data.index import IndexBuilder, IndexContents, indexed
from twinstep.data.released import in_format_1
from twinstep.data.split_names import (
    SPLITS,
    report_splits,
    split_named,
    splits_among,
    splits_among_classes,
)
from twinstep.data.tree import normalised_name, visible_entries
from twinstep.errors import UsageError, listing

_MOST_WRAPPERS = 8


@dataclass(frozen=True)
class Layout:
    """Holds the paths of each split, and those beside them that belong to none."""

    train: list[Path]
    """Lists the training files, or one folder."""
    val: list[Path] = field(default_factory=list)
    """Lists the validation files, or one folder."""
    test: list[Path] = field(default_factory=list)
    """Lists the test files, or one folder."""
    left_out: list[Path] = field(default_factory=list)
    """Lists what lies beside them, and names no split."""

    def report(self, root: Path, val: Sequence[Path]) -> None:
        """Prints each split's paths. `val` is what is held out, which `val_root` may have named."""
        named = {path.name: split_named(path.name) for path in self.train}
        held = [name for name, split in named.items() if split in ("val", "test")]
        if held and len(set(named.values())) > 1 and not in_format_1():
            terminal.warn(
                f"In {root}, the training files include {listing(held, 4)}. To hold a file out, "
                "name the splits with dataset.root=… and dataset.val_root=…"
            )
        splits: dict[Path, str | None] = dict.fromkeys([*self.left_out, *self.val])
        for split, paths in zip(SPLITS, (self.train, [], self.test), strict=True):
            splits |= dict.fromkeys(paths, split)
        splits |= dict.fromkeys(val, "val")
        if set(splits.values()) == {"train"}:
            return
        names = (str(p.relative_to(root) if root in p.parents else p) for p in splits)
        report_splits(dict(zip(names, splits.values(), strict=True)))


def layout_of_files(files: Sequence[Path]) -> Layout:
    """Sorts a folder's tables or shards into splits. Without a training file, all are training."""
    roles = {path: role_of(path.stem) for path in files}
    splits: dict[Path, str | None] = {path: role or "train" for path, role in roles.items()}
    if not in_format_1() and len(set(roles.values())) > 1:
        # Beside `train.csv`, a file such as `classes.csv` holds no examples.
        named = splits_among(path.name for path in files)
        for path, role in roles.items():
            # `blood_test` may be a subject, but `laion_val` is hardly one.
            is_val = role == "val" and any(map(is_plain_name, words(path.stem)))
            splits[path] = role if is_val else named[path.name] or role
        both = [p for p in files if roles[p] == "train" and "trainval" in "".join(words(p.stem))]
        if {"train", "val"} <= {roles[path] for path in files if path not in both}:
            splits |= dict.fromkeys(both)  # `trainval.csv` repeats the held-out examples.
    if "train" not in splits.values():
        return Layout(list(files))
    return Layout(*([p for p in files if splits[p] == split] for split in (*SPLITS, None)))


def layout_of_tables(root: Path, suffix: str, cache: str | None) -> Layout:
    """Finds each split's files with `suffix`: in `root`, or in its folders such as `train`."""

    def within(folders: list[Path]) -> list[Path]:
        entries = ((folder, each.name) for folder in folders for each in visible_entries(folder))
        return sorted(folder / name for folder, name in entries if name.lower().endswith(suffix))

    if not root.is_dir():
        return Layout([root])
    if not (files := within([root])):
        found = layout_of_folders(root, cache)
        return Layout(within(found.train), within(found.val), within(found.test), found.left_out)
    if not in_format_1():
        return layout_of_files(files)
    if held_out := [path.name for path in files if split_named(path.name) in ("val", "test")]:
        terminal.warn(
            f"This run keeps the split that it began with, which trains on {listing(held_out)}. "
            "To hold those out, start anew with run.fresh=true."
        )
    return Layout(files)


def layout_of_folders(
    root: Path, cache: str | None, classes: Collection[str] | None = None
) -> Layout:
    """Finds at most one folder for each split. Without any, `root` itself is for training.

    Where folders may be classes, `classes` holds those that the user has listed, if any.
    """
    if not in_format_1():
        return _by_names(root, cache, classes) or _wrapped(root, cache, classes) or Layout([root])
    train, val = split_folders(root)
    if train == root and len(named := splits_among_classes(_entries(root, cache)[0])) > 1:
        terminal.warn(
            f"This run began before {listing(named)} in {root} were recognised as splits. It keeps "
            "its own split, which trains on all of them. To start anew, add run.fresh=true."
        )
    test = folder_of_tests(root, train)
    return Layout([train], [val] if val else [], [test] if test else [])


def _by_names(root: Path, cache: str | None, classes: Collection[str] | None) -> Layout | None:
    folders, loose = _entries(root, cache)
    splits = splits_in(root, folders, classes)
    train, val, test = (
        _plainest([root / name for name in splits if splits[name] == split]) for split in SPLITS
    )
    if val and not train:
        raise UsageError(
            f"{root} has the folder {val[0].name}, but no folder train beside it. To use that "
            "folder alone, make it dataset.root."
        )
    if not train:
        is_alone = test and len(folders) == 1 and not loose
        return Layout([_unwrapped(test[0])]) if is_alone else None
    if len(val) > 1 and not is_plain_name(val[0].name):
        val = []  # Neither of `val1` and `val2` has the better claim, so both are reported.
    chosen = _only(train), _only(val), test[:1]
    left_out = [root / name for name in folders if not any(root / name in c for c in chosen)]
    if loose:
        terminal.warn(f"In {root}, skipped {loose:,} picture(s) outside the folders of the splits.")
    train, val, test = ([_unwrapped(folder) for folder in each] for each in chosen)
    return Layout(train, val, test, left_out)


def _wrapped(root: Path, cache: str | None, classes: Collection[str] | None) -> Layout | None:
    """Looks for the splits further down, as an archive often unpacks into more folders."""
    beside: list[Path] = []
    for _ in range(_MOST_WRAPPERS):
        folders, loose = _entries(root, cache)
        filled = (name for name in folders if len(folders) == 1 or holds_pictures(root / name))
        if loose or len(inner := list(islice(filled, 2))) != 1:
            break
        if not inner[0].isprintable() or inner[0] in (classes or ()):
            break
        beside += [root / name for name in folders if name != inner[0]]
        root /= inner[0]
        splits = set(splits_in(root, _entries(root, cache)[0], classes).values())
        if len(splits) > 1 and (found := _by_names(root, cache, classes)):
            return replace(found, left_out=[*beside, *found.left_out])
    return None


def _plainest(folders: list[Path]) -> list[Path]:
    folders = [each for each in folders if is_plain_name(each.name)] or folders
    return list({folder.resolve(): folder for folder in folders}.values())


def _only(folders: list[Path]) -> list[Path]:
    if len(folders) > 1:
        raise UsageError(
            f"{folders[0].parent} has several folders for one split: "
            f"{listing(each.name for each in folders)}. Name those to use with dataset.root=… and "
            "dataset.val_root=…"
        )
    return folders


def _unwrapped(folder: Path) -> Path:
    """Enters `seg_train/seg_train`, which is what unpacking `seg_train.zip` often gives."""
    inner = folder / folder.name
    if inner.is_dir() and all(entry.name == inner.name for entry in visible_entries(folder)):
        return inner
    return folder


def _entries(folder: Path, cache: str | None) -> tuple[list[str], int]:
    """Names the subfolders, and counts the pictures. A million take long, so this is cached."""
    notes = indexed(cache, folder, partial(_look, folder), "layout", task="Looking into").notes
    return notes["folders"], notes["pictures"]


def _look(folder: Path, builder: IndexBuilder) -> IndexContents:
    builder.watch(folder)
    folders, pictures = [], 0
    for entry in visible_entries(folder):
        builder.meter.tick()
        if entry.is_dir():
            folders.append(entry.name)
        elif is_image(entry.name):
            pictures += 1
        elif entry.is_symlink():
            builder.watch(Path(entry.path))  # It may be a split, on a disk that is not mounted.
    return {}, {"folders": sorted(folders, key=normalised_name), "pictures": pictures}
