"""Decides which videos are held out. Videos from one source stay together."""

import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from twinstep import UsageError, terminal
from twinstep.datasets import in_format_1, report_splits, split_named, splits_among
from twinstep.errors import listing
from twinstep_zoo.merlot_reserve.data.settings import VideoDataset

Splits = dict[str, str | None]
"""Maps each video's name to "train", "val" or "test", or to None if it is left out."""


def assign(s: VideoDataset, marks: Mapping[str, Sequence[str]]) -> Splits:
    """Splits the videos and reports the outcome. Those that share a mark have one source."""
    names, source_of = list(marks), _sources(s, marks)
    splits = _by_name(s, names)
    if in_format_1():
        held = s.split(names)
        if missed := [n for n in names if n not in held and splits[n] in ("val", "test")]:
            terminal.warn(
                f"This run keeps the split that it began with, and trains on {len(missed):,} "
                f"video(s) that are named as held out: {listing(missed, 4)}. To hold them out, add "
                "run.fresh=true."
            )
        splits = {name: "val" if name in held else "train" for name in names}
    elif "val" in splits.values():
        s.refuse_idle_fraction()
    else:
        s.refuse_idle_patterns()
        drawn = s.drawn(sorted({source_of[name] for name in names if splits[name] == "train"}))
        splits |= {n: "val" for n in names if splits[n] == "train" and source_of[n] in drawn}
    if "train" not in splits.values():
        raise UsageError(f"dataset.held_out={list(s.held_out)} leaves nothing to train on.")
    report_splits(splits)
    _warn_of_leaks(splits, source_of)
    return splits


def identity(splits: Splits) -> list[str]:
    """Lists what a fingerprint must know of the split."""
    held = sorted(name for name, split in splits.items() if split == "val")
    return held + sorted(f"{s}: {n}" for n, s in splits.items() if s not in ("train", "val"))


def _by_name(s: VideoDataset, names: list[str]) -> Splits:
    if not s.held_out:
        return dict.fromkeys(names, "train")
    named: Splits = dict(splits_among(names))
    if s.held_out != VideoDataset.held_out:
        rest: Splits = {name: "test" if named[name] == "test" else "train" for name in names}
        return rest | {n: "val" for n in names if any(fnmatchcase(n, p) for p in s.held_out)}
    # A folder that holds only one split can still be trained on, and `train.mp4` may show a train.
    in_folders = any(split_named(folder) for folder in {PurePosixPath(n).parent for n in names})
    found = set(named.values())
    if "train" not in found or (found <= {"train", None} and not in_folders):
        return dict.fromkeys(names, "train")
    return named


def _sources(s: VideoDataset, marks: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Maps each video to the first name among those that it is linked to by any chain of marks."""
    leader = {name: name for name in marks}

    def first(name: str) -> str:
        while leader[name] != name:
            leader[name] = leader[leader[name]]
            name = leader[name]
        return name

    marked: dict[str, str] = {}
    for name, own in marks.items():
        for mark in (*own, *_marks_in(name, s.source_pattern)):
            low, high = sorted([first(name), first(marked.setdefault(mark, name))])
            leader[high] = low
    return {name: first(name) for name in marks}


def _marks_in(name: str, pattern: str | None) -> Iterable[str]:
    yield f"stem {name.rpartition('.')[0] or name}"
    if pattern:
        if not (found := re.search(pattern, name)):
            raise UsageError(f"dataset.source_pattern={pattern} does not match the video {name}.")
        yield f"pattern {found.groups() or found[0]}"


def _warn_of_leaks(splits: Splits, source_of: Mapping[str, str]) -> None:
    trained = {source_of[name]: name for name, split in splits.items() if split == "train"}
    leaks = [
        f"{name} (as {trained[source_of[name]]})"
        for name, split in splits.items()
        if split in ("val", "test") and source_of[name] in trained
    ]
    if leaks:
        terminal.warn(
            f"{len(leaks):,} held-out video(s) have the same source as a training video, which "
            f"inflates their scores: {listing(leaks, 4)}. "
            + ("This run keeps its split." if in_format_1() else "Move them to one split.")
        )
