"""Groups examples into buckets, such as pictures of one shape, that a batch never mixes."""

import functools
from dataclasses import dataclass

import numpy as np

from twinstep.data.shuffling import shuffled


@dataclass(frozen=True, eq=False)
class Buckets:
    """Assigns each example of a source to a bucket. A batch holds examples of one bucket only.

    A source whose examples differ in shape exposes one as its attribute `buckets`.
    """

    of: np.ndarray
    """Holds the number of each example's bucket."""

    @functools.cached_property
    def members(self) -> list[np.ndarray]:
        """Returns the indices of the examples in each bucket, leaving out empty buckets."""
        return [np.flatnonzero(self.of == bucket) for bucket in np.unique(self.of)]

    def batches(self, batch_size: int) -> tuple[int, ...]:
        """Returns how many batches each of `members` gives in an epoch.

        A bucket that is too small to fill a batch gives one, and repeats examples in it.
        """
        return tuple(max(1, len(each) // batch_size) for each in self.members)

    def turn(self, number: int, batch_size: int, *seed: object) -> tuple[int, int]:
        """Returns which of `members` gives batch `number` of an epoch, and how many it gave before.

        The values in `seed` decide how the buckets are interleaved.
        """
        buckets, earlier = _turns(self.batches(batch_size), *seed)
        return int(buckets[number]), int(earlier[number])

    def turn_in_order(self, number: int, batch_size: int) -> tuple[int, int]:
        """Does as `turn`, but takes the batches in the order of their first examples."""
        buckets, earlier = _turns_in_order(self, batch_size)
        return int(buckets[number]), int(earlier[number])


@functools.lru_cache(maxsize=1)
def _turns_in_order(buckets: Buckets, batch_size: int) -> tuple[np.ndarray, np.ndarray]:
    owed = buckets.batches(batch_size)
    firsts = [each[::batch_size][:n] for each, n in zip(buckets.members, owed, strict=True)]
    order = np.argsort(np.concatenate(firsts))
    earlier = np.concatenate([np.arange(n) for n in owed])
    return np.repeat(np.arange(len(owed)), owed)[order], earlier[order]


@functools.lru_cache(maxsize=4)
def _turns(owed: tuple[int, ...], *seed: object) -> tuple[np.ndarray, np.ndarray]:
    # Shuffling all batches is the same as picking each bucket in proportion to its remaining ones.
    total = sum(owed)
    buckets = np.repeat(np.arange(len(owed)), owed)[shuffled(np.arange(total), total, *seed)]
    earlier = np.empty(total, np.int64)
    earlier[np.argsort(buckets, kind="stable")] = np.concatenate([np.arange(n) for n in owed])
    return buckets, earlier


def buckets_of(source: object) -> Buckets | None:
    """Returns the buckets of a source, or None if it has none."""
    return getattr(source, "buckets", None)
