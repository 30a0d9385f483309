"""Describes the batches that one rank needs from a loader."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from twinstep.contracts.data import COLLATED, Batch, Collated
from twinstep.contracts.draws import Draws
from twinstep.data.batches import Prepare, Share
from twinstep.data.loaders.loader import Collate

Gather = Callable[[Any], list[Any]]
"""Returns every rank's JSON value."""


@dataclass(frozen=True)
class Batching:
    share: Share
    devices: int
    seed: int
    purpose: str
    """Names the stream of draws: `train` or `eval`."""
    prepare: Prepare
    collate: Collate | None = None
    """Holds the default collation of a model that takes batches as they are collated.

    Any other model takes columns, which are padded so that they divide among the devices.
    """

    def draws(self, step: int, positions: np.ndarray) -> Draws:
        return Draws(self.seed, self.purpose, step if self.purpose == "train" else 0, positions)

    def padded(self, size: int) -> int:
        """Returns the least size from `size` on that divides among devices and micro-batches."""
        return size + -size % (self.devices * self.share.microbatches)


def of_collated(parts: Sequence[Collated]) -> Batch:
    """Returns a batch whose only column counts the examples of `parts`."""
    size = sum(part.size for part in parts)
    return {COLLATED: tuple(parts), "weight": np.full(max(1, size), bool(size), np.float32)}
