"""Tells a fault from rounding by measuring again, with slightly different numbers.

A fault gives the same difference again. Rounding gives another one, and a near-tie in a ReLU or an
argmax is gone. So neither the size of a difference nor the number of steps that show it matters.
"""

from collections import Counter
from collections.abc import Callable, Collection

import numpy as np

from twinstep.contracts.data import Batch
from twinstep.contracts.probe import Arrays
from twinstep.parity.differences import norm
from twinstep.parity.readings import Gap, Key, Reading

Measure = Callable[[Arrays, Batch], Reading]
"""Compares the twins for a state and a batch."""

_NUDGE = 1e-4
"""Holds the relative change in each weight: far above rounding, and too little to alter a fault."""
_SAME = 0.1
"""Holds the share of a difference by which its repetition may be off."""
_HITS, _MISSES = 6, 3
"""Count the repetitions that confirm a fault, and the failures that dismiss it.

The rounding of a single number can repeat by chance, and a new near-tie can cover a fault.
"""


def repeating(
    suspects: dict[Key, Gap],
    measure: Measure,
    state: Arrays,
    batch: Batch,
    parameters: Collection[str],
) -> dict[Key, float]:
    """Returns the relative differences of those suspects that come back after each nudge."""
    rng, undecided = np.random.default_rng(0), set(suspects)
    hits, misses = Counter[Key](), Counter[Key]()

    def nudged(array: np.ndarray) -> np.ndarray:
        factors = 1 + _NUDGE * rng.standard_normal(array.shape, np.float32)
        return np.asarray(array * factors, array.dtype)

    names = [f"model/{name}" for name in parameters if f"model/{name}" in state]
    while undecided:
        # The examples' weights move too, for sums that cancel whatever the parameters are.
        again = measure(
            state | {name: nudged(state[name]) for name in names},
            batch | {"weight": nudged(batch["weight"])},
        ).suspects
        for key in undecided:
            (hits if key in again and _same(suspects[key], again[key]) else misses)[key] += 1
        undecided = {key for key in undecided if hits[key] < _HITS and misses[key] < _MISSES}
    return {key: gap.relative for key, gap in suspects.items() if hits[key] == _HITS}


def _same(first: Gap, second: Gap) -> bool:
    finite = [bool(np.isfinite(each.values).all()) for each in (first, second)]
    if not all(finite):
        return not any(finite)
    return norm(first.values - second.values) <= _SAME * norm(first.values)
