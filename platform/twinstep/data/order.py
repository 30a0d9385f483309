"""The order of examples in an epoch, at a cost that does not depend on the epoch."""

import functools
import importlib
import sys
from types import ModuleType

import numpy as np

from twinstep.data.draws import key, random_bits

# Grain's shuffle walks a cycle of at least 2¹⁶ numbers, which is slow for fewer examples.
_SORTED_BELOW = 2**16


def shuffled(positions: np.ndarray, size: int, *seed: object) -> np.ndarray:
    """The entries at `positions` of one permutation of `range(size)`."""
    if size < _SORTED_BELOW:
        return _permutation(size, key(*seed))[positions]
    shuffle, short_seed = import_grain().experimental.index_shuffle, key(*seed) % 2**32
    return np.array([shuffle(int(each), size - 1, short_seed, 4) for each in positions], np.int64)


@functools.lru_cache(maxsize=8)
def _permutation(size: int, start: int) -> np.ndarray:
    return np.argsort(random_bits(np.array([start], np.uint64), np.arange(size)), kind="stable")


def import_grain() -> ModuleType:
    """Grain imports JAX if it can, which a Lightning run has no use for, so JAX is hidden."""
    if "jax" in sys.modules or "grain" in sys.modules:
        return importlib.import_module("grain")
    sys.modules["jax"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("grain")
    finally:
        del sys.modules["jax"]
