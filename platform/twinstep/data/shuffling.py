"""The order of examples in an epoch, at a cost that does not depend on the epoch."""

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


def shuffled(positions: np.ndarray, size: int, *seed: object) -> np.ndarray:
    """The entries at `positions` of one permutation of `range(size)`."""
    if size < _SORTED_BELOW:
        return _permutation(size, stable_hash(*seed))[positions]
    shuffle, short_seed = import_grain().experimental.index_shuffle, stable_hash(*seed) % 2**32
    return np.array([shuffle(int(each), size - 1, short_seed, 4) for each in positions], np.int64)


def shuffled_locally(positions: np.ndarray, size: int, *seed: object) -> np.ndarray:
    """Like `shuffled`, but each window of positions draws on a few runs of neighbours."""
    windows, places = np.divmod(positions, _WINDOW)
    for window in np.unique(windows).tolist():
        inside, length = windows == window, min(_WINDOW, size - window * _WINDOW)
        places[inside] = shuffled(places[inside], length, *seed, "window", window)
    runs, places = np.divmod(windows * _WINDOW + places, _RUN)
    whole = runs < size // _RUN
    runs[whole] = shuffled(runs[whole], size // _RUN, *seed, "runs")
    # The turn gives each epoch other runs, and another partial run at its end.
    return (runs * _RUN + places + stable_hash(*seed, "turn") % size) % size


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
