"""Examples that can share a batch only with others of their bucket, such as pictures of a shape."""

import functools
from dataclasses import dataclass

import numpy as np

from twinstep.data.shuffling import shuffled


@dataclass(frozen=True, eq=False)
class Buckets:
    of: np.ndarray
    """The number of each example's bucket."""

    @functools.cached_property
    def members(self) -> list[np.ndarray]:
        """The indices of the examples in each bucket that has any."""
        return [np.flatnonzero(self.of == bucket) for bucket in np.unique(self.of)]

    def batches(self, batch_size: int) -> tuple[int, ...]:
        """How many each bucket gives in an epoch. One that cannot fill a batch repeats examples."""
        return tuple(max(1, len(each) // batch_size) for each in self.members)

    def turn(self, number: int, batch_size: int, *seed: object) -> tuple[int, int]:
        """Which of `members` gives an epoch's batch `number`, and how many it has given before."""
        buckets, earlier = _turns(self.batches(batch_size), *seed)
        return int(buckets[number]), int(earlier[number])


@functools.lru_cache(maxsize=4)
def _turns(owed: tuple[int, ...], *seed: object) -> tuple[np.ndarray, np.ndarray]:
    # A shuffle of all turns is the same as picking each in proportion to what is still owed.
    total = sum(owed)
    buckets = np.repeat(np.arange(len(owed)), owed)[shuffled(np.arange(total), total, *seed)]
    earlier = np.empty(total, np.int64)
    earlier[np.argsort(buckets, kind="stable")] = np.concatenate([np.arange(n) for n in owed])
    return buckets, earlier


def buckets_of(source: object) -> Buckets | None:
    return getattr(source, "buckets", None)
