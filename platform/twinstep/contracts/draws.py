"""Draws random numbers that follow from the seed and an example's position in the run."""

import hashlib
import math
from dataclasses import dataclass, replace

import numpy as np


def stable_hash(*parts: object) -> int:
    """Returns a 64-bit hash of `parts` as text, which is the same in any process on any machine."""
    digest = hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def random_bits(start: np.ndarray, counters: np.ndarray) -> np.ndarray:
    """Returns the outputs at `counters` of the SplitMix64 generators whose states are `start`."""
    bits = start + (counters.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@dataclass(frozen=True)
class Draws:
    """Draws random numbers for some examples of one batch. Every result has a row for each.

    A row depends on the seed, the draw's name and the example's position in the stream. It does
    not depend on which other rows are drawn with it, so ranks and workers cannot change it.
    """

    seed: int
    """Holds the run's seed."""
    stream: str
    """Names the sequence of examples, such as `train`. Different streams draw different numbers."""
    step: int
    """Holds the number of completed training steps. It is 0 for every evaluation batch."""
    positions: np.ndarray
    """Holds each example's position in the stream."""

    def uniform(self, name: str, *shape: int) -> np.ndarray:
        """Returns float32 values in [0, 1), of shape `(examples, *shape)`."""
        return (self._bits(name, shape) >> np.uint64(40)).astype(np.float32) / 2**24

    def integers(self, name: str, high: int, *shape: int) -> np.ndarray:
        """Returns int64 values in [0, `high`), of shape `(examples, *shape)`."""
        return (self._bits(name, shape) % np.uint64(high)).astype(np.int64)

    def normal(self, name: str, *shape: int) -> np.ndarray:
        """Returns standard normal float32 values, of shape `(examples, *shape)`."""
        radius = np.sqrt(-2 * np.log1p(-self.uniform(f"{name}/radius", *shape)))
        return radius * np.cos(2 * math.pi * self.uniform(f"{name}/angle", *shape))

    def shared(self) -> "Draws":
        """Returns draws whose rows are all the same, for what is decided once per global batch.

        They follow `step`, so all evaluation batches get the same ones.
        """
        positions = np.full_like(self.positions, self.step)
        return replace(self, stream=f"{self.stream}/shared", positions=positions)

    def _bits(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        rows = random_bits(
            np.array([stable_hash(self.seed, self.stream, name)], np.uint64), self.positions
        )
        bits = random_bits(rows[:, None], np.arange(math.prod(shape)))
        return bits.reshape(len(rows), *shape)
