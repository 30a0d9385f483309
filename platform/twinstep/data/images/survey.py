"""Finds out which rows of a store show the same picture, and which values its pictures use."""

import contextlib
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from twinstep import terminal
from twinstep.contracts.draws import stable_hash
from twinstep.data.images.decoding import Damaged, stored_levels
from twinstep.data.images.levels import Levels
from twinstep.data.images.source import Split, Store
from twinstep.data.images.transforms import Preprocessing
from twinstep.data.index import IndexBuilder, IndexContents, evenly_spaced, indexed

SAMPLED = 256


@dataclass(frozen=True, kw_only=True)
class _Undecoded(Preprocessing):
    """Keeps the bytes that a store asks it to decode, so that a user's store needs no method."""

    contents: list[bytes] = field(default_factory=list)

    def decode(self, content: bytes) -> Image.Image:
        self.contents.append(content)
        raise Damaged("is not decoded")


class _NoBytes(Exception):
    """Says that a store makes its pictures without `Preprocessing.decode`."""


def _content(store: Store, row: int) -> bytes | None:
    target = _Undecoded(height=256, width=256, channels=3)
    try:
        store.image(row, target)
    except Damaged:
        return next(iter(target.contents), None)
    raise _NoBytes


def _place(store: Store) -> Path:
    return Path(terminal.printable(store.name(0)))


def picture_ids(split: Split, cache: str | None) -> np.ndarray:
    """Returns a number for each row of the split, which rows with one picture have in common.

    A store with `identity` is asked, and the pictures of any other are compared by their bytes.
    """
    store = split.store
    build = partial(_identify, store, split.digest)
    place, task = _place(store), "Looking for repeated pictures, from"
    index = indexed(cache, place, build, "identities", split.digest, task=task)
    ids = index.columns["ids"].array
    return ids if split.rows is None else ids[split.rows]


def _identify(store: Store, digest: str, builder: IndexBuilder) -> IndexContents:
    identity: Callable[[int], bytes | None] = getattr(store, "identity", partial(_content, store))
    if isinstance(root := getattr(store, "root", None), Path):
        builder.watch(root)  # A copy of the data in the same place has other inodes.
    # A row whose picture cannot be had counts as one of its own.
    ids = np.arange(len(store), dtype=np.uint64) ^ np.uint64(stable_hash(digest))
    builder.meter.total = len(store)
    with contextlib.suppress(_NoBytes):
        for row in range(len(store)):
            if content := identity(row):
                ids[row] = int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())
            builder.meter.done += 1
            builder.meter.tick()
    return {"ids": ids}, {}


def sampled_levels(split: Split, max_pixels: int, cache: str | None) -> list[Levels]:
    """Describes those of some evenly spread pictures that have more than 8 bits."""
    store = split.store

    def build(builder: IndexBuilder) -> IndexContents:
        found = []
        for row in evenly_spaced(len(store), SAMPLED):
            builder.meter.tick()
            with contextlib.suppress(Damaged, _NoBytes):
                found.append(stored_levels(_content(store, row) or b"", max_pixels))
        return {}, {"levels": list(filter(None, found))}

    place, task = _place(store), "Sampling the pictures, from"
    index = indexed(cache, place, build, "levels", 2, split.digest, max_pixels, task=task)
    return [Levels(*each) for each in index.notes["levels"]]
