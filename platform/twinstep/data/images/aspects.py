"""Sorts the pictures of any dataset into buckets by their aspect ratio."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from twinstep.contracts.data import Data, Source
from twinstep.contracts.draws import stable_hash
from twinstep.data.buckets import Buckets
from twinstep.data.images.decoding import Damaged
from twinstep.data.images.source import ImageSource, Store
from twinstep.data.images.transforms import Preprocessing
from twinstep.data.index import IndexBuilder, IndexContents, indexed

_AT_ONCE = 1024

Sizes = Mapping[float, tuple[int, int]]
"""Maps each ratio of height to width to the (height, width) that its pictures are given."""


def in_buckets(data: Data, sizes: Sizes) -> Data:
    """Returns `data` with its pictures in buckets by aspect ratio, so that each batch has one size.

    `sizes` maps ratios of height to width to a (height, width). Each picture takes the size of the
    ratio nearest to its own. Call this from a definition's `prepare_data`. A source that is not an
    `ImageSource` is left as it is.
    """

    def divided(source: Source) -> Source:
        if not isinstance(source, ImageSource):
            return source
        aspects = _aspects(source) if len(sizes) > 1 else np.ones(len(source))
        of = nearest_ratio(aspects, list(sizes))
        # A damaged picture joins the fullest bucket, where it is refused or skipped as usual.
        of[np.isnan(aspects)] = np.bincount(of[~np.isnan(aspects)], minlength=1).argmax()
        return replace(source, buckets=Buckets(of), sizes=tuple(sizes.values()))

    return replace(
        data,
        train=divided(data.train),
        val=data.val and divided(data.val),
        fingerprint=f"{stable_hash(data.fingerprint, dict(sizes)):016x}",
    )


def nearest_ratio(aspects: np.ndarray, ratios: Sequence[float]) -> np.ndarray:
    """Returns, for each of `aspects`, the index of the nearest value in `ratios`."""
    order = np.argsort(ratios).astype(np.int16)
    rising = np.array(ratios)[order]
    return order[np.searchsorted((rising[:-1] + rising[1:]) / 2, aspects)]


def _aspects(source: ImageSource) -> np.ndarray:
    split = source.split
    if (aspects := split.store.known_aspects()) is None:
        measure = functools.partial(_measure, source)
        settings = "aspects", split.digest, source.target.max_pixels
        place, task = Path(split.store.name(0)), "Measuring the pictures, from"
        index = indexed(source.cache, place, measure, *settings, task=task, splits=True)
        aspects = index.columns["aspects"].array
    return aspects if split.rows is None else aspects[split.rows]


def _measure(source: ImageSource, builder: IndexBuilder) -> IndexContents:
    store, rows = source.split.store, range(len(source.split.store))
    chunks = [rows[first : first + _AT_ONCE] for first in rows[::_AT_ONCE]]
    found = builder.parts(chunks, functools.partial(_aspects_of, store, source.target), size=len)
    return {"aspects": np.concatenate([np.array(each, np.float32) for each in found])}, {}


def _aspects_of(store: Store, target: Preprocessing, rows: range) -> list[float]:
    aspects = []
    for row in rows:
        try:
            width, height = store.size(row, target)
            aspects.append(height / width)
        except Damaged:
            aspects.append(np.nan)
    return aspects
