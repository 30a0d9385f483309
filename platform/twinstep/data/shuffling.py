"""Shuffles the examples of an epoch, at a cost that does not depend on the epoch."""

import functools
import importlib
import sys
from types import ModuleType

import numpy as np

from twinstep.contracts.draws import random_bits, stable_hash

# Grain's shuffle walks a cycle of at least 2¹⁶ numbers, which is slow for fewer examples.
_SORTED_BELOW = 2**16
_RUN = 128
_WINDOW = 128 * _RUN


class Format1Seed(int):
    """Marks the seed of a run in format 1, which keeps its order where Grain's is faulty."""


class Format2Seed(int):
    """Marks the seed of a later run, whose order is mixed more thoroughly.

    Any other seed keeps the released order, because it may decide a dataset's split.
    """


def shuffled(positions: np.ndarray, size: int, *seed: object) -> np.ndarray:
    """Returns the entries at `positions` of a random permutation of `range(size)`.

    The values in `seed`, such as a run's seed, a label and an epoch, decide the permutation. It is
    the same in every process, so each can ask for only the positions that it needs.
    """
    if size < _SORTED_BELOW:
        return _permutation(size, stable_hash(*seed))[positions]
    shuffle, short_seed = import_grain().experimental.index_shuffle, stable_hash(*seed) % 2**32
    # With a last index that is a power of four, Grain drops that index and repeats another.
    faulty = size - 1 == 4 ** (int(size).bit_length() // 2) and Format1Seed not in map(type, seed)
    # After Grain's usual four rounds, neighbours still correlate, and batches are too alike.
    rounds = 8 if faulty or Format2Seed in map(type, seed) else 4

    def at(index: int) -> int:
        while (index := shuffle(index, size - 1 + faulty, short_seed, rounds)) == size:
            pass
        return index

    return np.array([at(int(each)) for each in positions], np.int64)


def shuffled_locally(positions: np.ndarray, size: int, *seed: object) -> np.ndarray:
    """Shuffles like `shuffled`, but keeps reads local.

    Each window of positions takes its examples from a few runs of consecutive indices.
    """
    windows, places = np.divmod(positions, _WINDOW)
    for window in np.unique(windows).tolist():
        inside, length = windows == window, min(_WINDOW, size - window * _WINDOW)
        places[inside] = shuffled(places[inside], length, *seed, "window", window)
    runs, places = np.divmod(windows * _WINDOW + places, _RUN)
    whole = runs < size // _RUN
    runs[whole] = shuffled(runs[whole], size // _RUN, *seed, "runs")
    # Rotating the indices gives each epoch different runs, and a different partial run at its end.
    return (runs * _RUN + places + stable_hash(*seed, "turn") % size) % size


@functools.lru_cache(maxsize=8)
def _permutation(size: int, start: int) -> np.ndarray:
    return np.argsort(random_bits(np.array([start], np.uint64), np.arange(size)), kind="stable")


def import_grain() -> ModuleType:
    """Imports Grain with JAX hidden, or it would load JAX into a Lightning run for nothing."""
    if "jax" in sys.modules or "grain" in sys.modules:
        return importlib.import_module("grain")
    sys.modules["jax"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("grain")
    finally:
        del sys.modules["jax"]
