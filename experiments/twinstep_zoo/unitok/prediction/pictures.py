"""Reads `predict`'s pictures in batches, at the size that `model.prediction` asks for."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image

from twinstep import Facts, UsageError
from twinstep.images import Damaged, Preprocessing, read_bytes, read_for_prediction
from twinstep_zoo.unitok.cropping import CentreCrop
from twinstep_zoo.unitok.settings import MOST_TOKENS, RESIZE_RATIO, Predicting, grid_of

T = TypeVar("T")
_AT_ONCE = 64


def batch_size(grid: Sequence[int]) -> int:
    """Returns the number of pictures in a batch, which is smaller for larger pictures.

    It is a power of two, since the predictor pads a batch to one.
    """
    return min(_AT_ONCE, 1 << max(0, (MOST_TOKENS // math.prod(grid)).bit_length() - 1))


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    while batch := list(itertools.islice(rest, size)):
        yield batch


def read_pictures(paths: Sequence[Path], asked: Predicting, facts: Facts) -> Iterator[np.ndarray]:
    """Yields bytes of shape (picture, height, width, 3), in the order of `paths`."""
    target = Preprocessing.from_facts(facts)
    if asked.size == "own":
        whole = (_whole(path, target) for path in paths)
        for shape, alike in itertools.groupby(whole, np.shape):
            yield from map(np.stack, batched(alike, batch_size(grid_of(*shape[:2]))))
        return
    height, width = asked.sides or (target.height, target.width)
    target = replace(target, height=height, width=width)
    ratio = facts.get("resize_ratio", RESIZE_RATIO)
    original = CentreCrop(**vars(target), resampling=Image.Resampling.BILINEAR, ratio=ratio)
    for batch in batched(paths, batch_size(grid_of(height, width))):
        if asked.preprocessing == "original":
            yield np.stack([np.asarray(original.centre_crop(_decoded(p, target))) for p in batch])
        else:
            yield read_for_prediction(batch, {"preprocessing": target.as_fact()})


def _whole(path: Path, target: Preprocessing) -> np.ndarray:
    image = _decoded(path, target)
    if (tokens := math.prod(grid_of(image.height, image.width))) > MOST_TOKENS:
        raise UsageError(
            f"{path} has {image.width}×{image.height} pixels, which give {tokens:,} tokens, and "
            f"the limit is {MOST_TOKENS:,}. Shrink it, or give model.prediction.size a number."
        )
    return np.asarray(image)


def _decoded(path: Path, target: Preprocessing) -> Image.Image:
    try:
        return target.decode(read_bytes(path))
    except Damaged as error:
        raise UsageError(f"{path} {error}.") from None
