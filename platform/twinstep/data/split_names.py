"""Recognises the names that people give to splits, by one rule for every reader."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import PurePath
from typing import Literal, NamedTuple

from twinstep import terminal
from twinstep.errors import listing
from twinstep.terminal import printable

SplitName = Literal["train", "val", "test"]
SPLITS: tuple[SplitName, ...] = ("train", "val", "test")

_WORDS: dict[str, SplitName] = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "t10k", "devtest", "testdev"), "test"),
}
_NEIGHBOURS: dict[frozenset[str], SplitName] = {
    frozenset(("train", "val")): "train",  # Pascal VOC's `train_val` is for training.
    frozenset(("val", "test")): "test",  # COCO's `test-dev` is a part of its test set.
}
_FILLERS = (
    *("set", "data", "dataset", "split", "files", "part", "shard"),
    *("image", "images", "img", "imgs"),
)
_GLUED = re.compile(rf"^({'|'.join(_WORDS)})({'|'.join(_FILLERS)})$")
_SHARD_NUMBER = re.compile(r"\d+-of-\d+(-[\da-f]+)?")
_SUFFIX = re.compile(r"(\.tar)?(\.[a-z][a-z\d]{0,6})?(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)


class _Reading(NamedTuple):
    split: SplitName | None
    rest: tuple[str, ...]
    """Holds the name's other words. With none, the name can only mean the split."""


def split_named(name: str | PurePath) -> SplitName | None:
    """Returns "train", "val" or "test" if a name has a word for that split, and otherwise None.

    The name is that of a file, a folder or an array, or a path from the data's root. `seg_train`,
    `train2017`, `TrainSet`, `wiki.valid.txt`, `dev/a.txt` and `test-00000-of-00004.parquet` all
    have such a word, and `contest` has none. One name cannot tell `seg_train` from `bullet_train`,
    so give the names of a folder's entries to `splits_among`.
    """
    return _read_path(name).split


def is_only_a_split(name: str) -> bool:
    """Says whether a name has no other meaning, as `Train_images` has none, unlike `seg_train`."""
    split, rest = _read_path(name)
    return bool(split and not rest)


def splits_among(names: Iterable[str]) -> dict[str, SplitName | None]:
    """Maps each of a dataset's files to its split, or to None if it should be left out.

    The names are paths from the data's root. A word in a longer name counts if every name has one,
    or if two names differ only in it, as `wiki.train.txt` and `wiki.valid.txt` do. So a shelf of
    books keeps its `the_test_of_time.txt`. The files that name no split are for training, unless
    others are named so.
    """
    found = {name: _read_path(name) for name in names}
    named = {name: each.split for name, each in found.items()}
    if not all(named.values()):
        named = _certain(found)
    if "train" in named.values():
        return named
    return {name: split or "train" for name, split in named.items()}


def splits_among_classes(names: Collection[str]) -> dict[str, SplitName]:
    """Returns those of some sibling folders that are splits. It is empty if all may be classes.

    `train` is a class beside `bus` and `boat`, and a split beside `val`, beside `test`, or alone.
    """
    found = {name: _read(name) for name in names}
    named = {name: split for name, split in _certain(found).items() if split}
    if len(set(named.values())) > 1:
        return named
    return named if len(named) == len(found) else {}


def report_splits(splits: Mapping[str, str | None]) -> None:
    """Prints which files went to which split, and warns of those that went to none.

    `splits` maps each file's name to its split, as `splits_among` does. If all are for training,
    nothing is printed.
    """
    if set(splits.values()) <= {"train"}:
        return
    for split in dict.fromkeys((*SPLITS, *filter(None, splits.values()))):
        if names := [printable(name) for name, each in splits.items() if each == split]:
            terminal.say(f"{split}: {listing(names, 4)}")
    if left := [printable(name) for name, each in splits.items() if not each]:
        terminal.warn(
            f"Skipped {len(left):,} file(s) or folder(s) outside train, val and test: "
            f"{listing(left, 4)}."
        )


def words(name: str) -> list[str]:
    """Returns a name's words in lower case. Digits, punctuation and `camelCase` separate them."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", name)
    found = re.findall(r"t10k|[^\W\d_]+", _SHARD_NUMBER.sub(" ", spaced).lower())
    return [part for word in found for part in _GLUED.sub(r"\1 \2", word).split()]


def _read(name: str) -> _Reading:
    found = words(name)
    rest = tuple(word for word in found if word not in _WORDS and word not in _FILLERS)
    last: set[SplitName] = set()
    for word in reversed([word for word in found if word != "and"]):
        if word in _WORDS:
            last.add(_WORDS[word])
        elif last:
            break
    return _Reading(last.pop() if len(last) == 1 else _NEIGHBOURS.get(frozenset(last)), rest)


def _read_path(path: str | PurePath) -> _Reading:
    """Reads the outermost part that can only mean a split, or else the innermost that may."""
    *folders, name = PurePath(path).parts or ("",)
    stem = _SUFFIX.sub("", name, count=1)
    is_suffix = not any(word in _WORDS for word in words(name[len(stem) :]))  # Not in `wiki.test`.
    parts = [_read(part) for part in (*folders, stem if is_suffix else name)]
    named = [part for part in parts if part.split]
    return next((part for part in named if not part.rest), named[-1] if named else parts[-1])


def _certain(found: Mapping[str, _Reading]) -> dict[str, SplitName | None]:
    """Keeps the splits that are a whole name, or that tell otherwise equal names apart."""
    told_apart = defaultdict(set)
    for split, rest in found.values():
        if split:
            told_apart[rest].add(split)
    return {
        name: split if not rest or len(told_apart[rest]) > 1 else None
        for name, (split, rest) in found.items()
    }
