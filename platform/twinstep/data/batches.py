"""One rank's share of every batch, addressed by number."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from twinstep.data.dataset import Batch, Source
from twinstep.data.draws import Draws
from twinstep.data.order import shuffled
from twinstep.errors import UsageError

Prepare = Callable[[Batch, Draws], Batch]


@dataclass(frozen=True)
class Share:
    """Which rows of a global batch a rank reads."""

    batch_size: int
    rank: int = 0
    ranks: int = 1
    microbatches: int = 1

    @property
    def rows(self) -> np.ndarray:
        # Micro-batches are cut first, so that each has the same examples on any number of ranks.
        grid = np.arange(self.batch_size).reshape(self.microbatches, self.ranks, -1)
        return grid[:, self.rank].ravel()


def steps_per_epoch(source: Source, batch_size: int) -> int:
    if len(source) < batch_size:
        raise UsageError(
            f"schedule.batch_size={batch_size} exceeds the {len(source)} training examples. "
            f"Use at most {len(source)}."
        )
    return len(source) // batch_size


@dataclass(frozen=True)
class TrainBatches:
    """Each epoch is shuffled anew, and its last partial batch is dropped."""

    source: Source
    prepare: Prepare
    share: Share
    seed: int
    steps: int

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, step: int) -> Batch:
        size, rows = self.share.batch_size, self.share.rows
        epoch, number = divmod(step, steps_per_epoch(self.source, size))
        order = getattr(self.source, "epoch_order", shuffled)
        indices = order(number * size + rows, len(self.source), self.seed, "order", epoch)
        draws = Draws(self.seed, "train", step, step * size + rows)
        return _weighted(self.prepare(self.source.read(indices, draws), draws), rows >= 0)


@dataclass(frozen=True)
class EvalBatches:
    """The first `samples` of one fixed shuffle. The last batch is padded with zero weight."""

    source: Source
    prepare: Prepare
    share: Share
    seed: int
    samples: int

    def __len__(self) -> int:
        return math.ceil(self.samples / self.share.batch_size)

    def __getitem__(self, number: int) -> Batch:
        positions = number * self.share.batch_size + self.share.rows
        real = positions < self.samples
        positions = positions % self.samples
        indices = shuffled(positions, len(self.source), self.seed, "evaluation")
        draws = Draws(self.seed, "eval", 0, positions)
        return _weighted(self.prepare(self.source.read(indices, draws), draws), real)


def _weighted(batch: Batch, real: np.ndarray) -> Batch:
    """Adds the column `weight`, and gives both frameworks the same types."""
    columns = {name: np.asarray(column) for name, column in batch.items()}
    for name, column in columns.items():
        if column.shape[:1] != real.shape or column.dtype.kind not in "biuf":
            raise UsageError(
                f"The batch's {name!r} is {column.dtype} of shape {column.shape}, but every "
                f"column must hold numbers, with a row for each of {len(real)} examples."
            )
        if column.dtype == np.float64:
            columns[name] = column.astype(np.float32)
    columns["weight"] = (real * columns.get("weight", 1)).astype(np.float32)
    if "damaged" in columns:
        columns["damaged"] = columns["damaged"] & real  # padding repeats examples
    return columns
