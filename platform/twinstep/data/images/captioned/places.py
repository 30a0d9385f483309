"""Finds the shards that a folder or a pattern names, here or at a URL, without opening any."""

import fnmatch
import functools
import math
import os
import posixpath
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from braceexpand import braceexpand

from twinstep.config.validation import is_url
from twinstep.data import remote
from twinstep.data.skipped import Skipped
from twinstep.data.split_names import split_named, splits_among
from twinstep.data.tree import is_hidden, normalised_name, visible_entries
from twinstep.errors import UsageError

MAX_SHARDS = 1_000_000
SUFFIXES = (".tar", ".tar.gz", ".tgz")
_DEEPEST = 3

Sizes = dict[str, int]
"""Holds the sizes of shards by their paths or URLs, in order."""


def names_in_braces(key: str, pattern: str) -> list[str]:
    ranges = re.findall(r"\{-?(\d+)\.\.-?(\d+)", pattern)
    if math.prod(abs(int(last) - int(first)) + 1 for first, last in ranges) > MAX_SHARDS:
        raise UsageError(f"dataset.{key}={pattern} names more than {MAX_SHARDS:,} files.")
    try:
        return list(braceexpand(pattern, escape=False))
    except ValueError:
        raise UsageError(f"dataset.{key}={pattern} has an unmatched brace.") from None


def check_present(key: str, pattern: str) -> None:
    """Raises `UsageError` for local shards that are missing. It makes no request for a URL."""
    if is_url(pattern):
        remote.check_url(f"dataset.{key}", pattern)
    else:
        find_shards(key, pattern, Skipped())


def find_shards(
    key: str, pattern: str, skipped: Skipped, suffixes: tuple[str, ...] = SUFFIXES
) -> Sizes:
    """Returns the sizes of the files with those suffixes that `dataset.KEY` names, in order.

    The pattern is a file, a folder, or has braces, `*`, `?` and `**`. It may be a URL. Other files
    are counted in `skipped`, and finding none is a `UsageError`.
    """
    if is_url(pattern):
        remote.check_url(f"dataset.{key}", pattern)
    is_literal = not is_url(pattern) and Path(pattern).exists()
    names = [pattern] if is_literal else names_in_braces(key, pattern.rstrip("/"))
    finder = _Finder(skipped, suffixes, singly=len(names) <= remote.ASKED_SINGLY)
    found: Sizes = {}
    for name in names:
        if not (shards := dict(finder.shards(name, is_literal))):
            is_tar = suffixes == SUFFIXES
            kind, how = ("tar shard", " without an index") if is_tar else ("shard", "")
            raise UsageError(
                f"dataset.{key}={pattern} names {name}, but there is no {kind} there that "
                f"this machine may see. Only {_joined(suffixes, 'and')} files are read{how}."
            )
        found |= shards
        if len(found) > MAX_SHARDS:
            raise UsageError(f"dataset.{key}={pattern} names more than {MAX_SHARDS:,} files.")
    return found


def relative_names(shards: Collection[str]) -> list[str]:
    """Returns the shards' paths from the folder that holds them all, which stay when that moves."""
    start = os.path.commonprefix(list(shards)).rfind("/") + 1  # noqa: RUF071
    return [location[start:] for location in shards]


def splits_of(shards: Collection[str]) -> dict[str, str | None]:
    """Maps each shard to its split. If none would be for training, all are."""
    # Shards that differ only in their numbers are judged once, as there may be a million.
    kinds = [re.sub(r"\d{3,}", "000", name) for name in relative_names(shards)]
    among = splits_among(dict.fromkeys(kinds))
    # A shard that only seems to be held out is safer there than among the training shards.
    splits = {kind: split_named(kind) or among[kind] for kind in among}
    if "train" not in splits.values():
        return dict.fromkeys(shards, "train")
    return {location: splits[kind] for location, kind in zip(shards, kinds, strict=True)}


class _Finder:
    def __init__(self, skipped: Skipped, suffixes: tuple[str, ...], singly: bool) -> None:
        self._skipped, self._suffixes, self._singly = skipped, suffixes, singly
        self._entries = functools.cache(functools.partial(_entries, suffixes))

    def shards(self, pattern: str, is_literal: bool) -> Iterator[tuple[str, int]]:
        if not is_literal and (magic := re.search(r"/[^/]*[*?]", pattern)):
            yield from self._matching(pattern[: magic.start()], pattern[magic.start() + 1 :])
            return
        folder, name = posixpath.split(pattern)
        try:
            if self._singly:
                size = _size_of(self._suffixes, pattern)
            else:
                size = self._entries(folder)[name]
        except (KeyError, FileNotFoundError, NotADirectoryError):
            return
        yield from self._at(pattern, size, _DEEPEST)

    def _matching(
        self, folder: str, pattern: str, depth: int = _DEEPEST
    ) -> Iterator[tuple[str, int]]:
        first, _, rest = pattern.partition("/")
        if first == "**" and rest:
            yield from self._matching(folder, rest)
        for name, size in self._entries(folder).items():
            if first == "**" and rest:
                if size is None and depth:
                    yield from self._matching(f"{folder}/{name}", pattern, depth - 1)
            elif name == first or fnmatch.fnmatchcase(name, first):
                if not rest:
                    yield from self._at(f"{folder}/{name}", size, _DEEPEST)
                elif size is None:
                    yield from self._matching(f"{folder}/{name}", rest)

    def _at(self, location: str, size: int | None, depth: int) -> Iterator[tuple[str, int]]:
        if size is None and depth < 0:
            self._skipped.add(f"folder(s) more than {_DEEPEST} levels down", location)
        elif size is None:
            for name, own in self._entries(location).items():
                yield from self._at(f"{location}/{name}", own, depth - 1)
        elif location.lower().endswith(self._suffixes):
            yield location, size
        elif not self._describes_shard(location):
            self._skipped.add(f"file(s) that are not {_joined(self._suffixes, 'or')}", location)

    def _describes_shard(self, location: str) -> bool:
        """Recognises `0.parquet` and `0_stats.json` beside `0.tar`, as img2dataset writes them."""
        folder, name = posixpath.split(location)
        stem = re.sub(r"(\.parquet|(_stats)?\.json|\.idx)$", "", name)
        return any(stem + each in self._entries(folder) for each in self._suffixes)


def _joined(suffixes: tuple[str, ...], word: str) -> str:
    return f" {word} ".join(filter(None, (", ".join(suffixes[:-1]), suffixes[-1])))


def _entries(suffixes: tuple[str, ...], folder: str) -> dict[str, int | None]:
    try:
        if is_url(folder):
            found = remote.entries(folder)
        else:
            inside = visible_entries(Path(folder or "/")) if Path(folder or "/").is_dir() else ()
            found = {each.name: _size_here(suffixes, each.path) for each in inside}
    except FileNotFoundError:
        return {}
    return {n: found[n] for n in sorted(found, key=normalised_name) if not is_hidden(n)}


def _size_of(suffixes: tuple[str, ...], location: str) -> int | None:
    if is_url(location):
        return remote.size_of(location)
    if not os.path.lexists(location):
        raise FileNotFoundError(location)
    return _size_here(suffixes, location)


def _size_here(suffixes: tuple[str, ...], path: str) -> int | None:
    try:
        return None if os.path.isdir(path) else os.path.getsize(path)  # noqa: PTH112, PTH202
    except OSError as error:
        if not path.lower().endswith(suffixes):
            return 0
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
