"""Computes one rank's share of any batch from the batch's number."""

import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from twinstep.contracts.data import Batch, Source
from twinstep.contracts.draws import Draws
from twinstep.contracts.trees import flattened
from twinstep.data.buckets import buckets_of
from twinstep.data.shuffling import shuffled
from twinstep.errors import UsageError

Prepare = Callable[[Batch, Draws], Batch]


@dataclass(frozen=True)
class Share:
    """Describes which rows of a global batch a rank reads."""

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
    buckets = buckets_of(source)
    return sum(buckets.batches(batch_size)) if buckets else len(source) // batch_size


@dataclass(frozen=True)
class TrainBatches:
    """Gives the training batch of any step.

    Each epoch is shuffled anew. Its last partial batch, or that of each bucket, is dropped.
    """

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
        return self.read(step, epoch_indices(self.source, rows, size, self.seed, epoch, number))

    def read(self, step: int, indices: np.ndarray) -> Batch:
        rows = self.share.rows
        draws = Draws(self.seed, "train", step, step * self.share.batch_size + rows)
        return weighted(self.prepare(self.source.read(indices, draws), draws), rows >= 0)


def epoch_indices(
    source: Source, rows: np.ndarray, size: int, seed: int, epoch: int, number: int
) -> np.ndarray:
    """Returns the examples in some rows of an epoch's batch `number`, which has `size` rows."""
    order = getattr(source, "epoch_order", shuffled)
    if not (buckets := buckets_of(source)):
        return order(number * size + rows, len(source), seed, "order", epoch)
    bucket, number = buckets.turn(number, size, seed, "buckets", epoch)
    members = buckets.members[bucket]
    positions = (number * size + rows) % len(members)
    return members[order(positions, len(members), seed, "order", epoch, bucket)]


class OrderedBatches(TrainBatches):
    """Gives training batches in the source's own order, which is the same in every epoch."""

    def __getitem__(self, step: int) -> Batch:
        size, rows = self.share.batch_size, self.share.rows
        number = step % steps_per_epoch(self.source, size)
        if not (buckets := buckets_of(self.source)):
            return self.read(step, number * size + rows)
        bucket, number = buckets.turn_in_order(number, size)
        return self.read(step, buckets.members[bucket].take(number * size + rows, mode="wrap"))


@dataclass(frozen=True)
class EvalBatches:
    """Gives the evaluation batches, which hold the first `samples` examples of a fixed shuffle.

    A partial batch is padded with examples of zero weight.
    """

    source: Source
    prepare: Prepare
    share: Share
    seed: int
    samples: int

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, number: int) -> Batch:
        group, start = self._starts[number]
        places = start + self.share.rows
        return self._read(group[places % len(group)], places < len(group))

    def enter_worker(self, number: int, count: int) -> None:
        """Lets a source set up each loader worker, as one from a `DataLoader` does."""
        if hasattr(self.source, "enter_worker"):
            self.source.enter_worker(number, count, self.seed)

    def without_padding(self, number: int, devices: int) -> Iterator[tuple[Batch, int]]:
        """Yields a partial batch in pieces, each with the number of copies that it has of a row.

        The first piece has rows that divide among the devices, and each device gets all rows of
        the others. No row has zero weight. No device gets a single row unless it always does,
        because many models would squeeze that axis away.
        """
        group, start = self._starts[number]
        real, most = group[start : start + self.share.batch_size], self.share.batch_size // devices
        fewest, each = min(2, most), len(real) // devices - bool(len(real) % devices)
        if even := each * devices * (each >= fewest):
            yield self._whole(real[:even]), 1
        rest = real[even:]
        for piece in np.array_split(rest, -(-len(rest) // most)) if len(rest) else ():
            copies = devices * (fewest if len(piece) == 1 else 1)
            yield self._whole(np.tile(piece, copies)), copies

    def _whole(self, positions: np.ndarray) -> Batch:
        rows = replace(self.share, batch_size=len(positions)).rows
        return self._read(positions[rows], rows >= 0)

    def _read(self, positions: np.ndarray, real: np.ndarray) -> Batch:
        draws = Draws(self.seed, "eval", 0, positions)
        batch = self.source.read(self._indices(positions), draws)
        return weighted(self.prepare(batch, draws), real)

    def unpadded(self, number: int) -> int:
        """Returns how many rows of a global batch come before its padding."""
        group, start = self._starts[number]
        return min(self.share.batch_size, len(group) - start)

    @functools.cached_property
    def _starts(self) -> list[tuple[np.ndarray, int]]:
        """Lists, for each batch, its bucket's positions in the shuffle and its start among them."""
        groups = [positions := np.arange(self.samples)]
        if buckets := buckets_of(self.source):
            of = buckets.of[self._indices(positions)]
            groups = [positions[of == bucket] for bucket in np.unique(of)]
        size = self.share.batch_size
        return [(group, start) for group in groups for start in range(0, len(group), size)]

    def _indices(self, positions: np.ndarray) -> np.ndarray:
        return shuffled(positions, len(self.source), self.seed, "evaluation")


def as_columns(batch: Any, rows: int) -> Batch:
    """Flattens a batch to arrays, and casts float64 to float32 so that both frameworks agree."""
    columns = {name: np.asarray(column) for name, column in flattened(batch).items()}
    for name, column in columns.items():
        if column.shape[:1] != (rows,) or column.dtype.kind not in "biufU":
            raise UsageError(
                f"The batch's {name!r} is {column.dtype} of shape {column.shape}, but every "
                f"column must hold numbers or text, with a row for each of {rows} examples. Only "
                "a LightningModule takes batches of other forms."
            )
        if column.dtype == np.float64:
            columns[name] = column.astype(np.float32)
    return columns


def weighted(batch: Any, real: np.ndarray) -> Batch:
    """Returns a batch's columns with `weight`, which is 0 for the rows that are not `real`."""
    columns = as_columns(batch, len(real))
    if "weight" in columns:
        _check_weights(columns)
    columns["weight"] = (real * columns.get("weight", 1)).astype(np.float32)
    if "damaged" in columns:
        columns["damaged"] = (columns["damaged"].T * real).T  # Padding repeats examples.
    return columns


def _check_weights(columns: Batch) -> None:
    weights = columns["weight"]
    advice = "If it is a feature or a target, give it another name."
    if weights.dtype.kind == "U":
        raise UsageError(f"The column 'weight' holds text, but it weights the loss. {advice}")
    if weights.ndim > 1 or not (np.isfinite(weights) & (weights >= 0)).all():
        found = f"has shape {weights.shape}" if weights.ndim > 1 else f"holds {weights.min()}"
        raise UsageError(
            f"The column 'weight' {found}. It weights the loss, so each example needs one finite "
            f"number that is at least 0. {advice}"
        )
    if "damaged" not in columns or (weights != (columns["damaged"] == 0)).any():
        warnings.warn(
            f"The column 'weight' weights each example's loss and metrics. {advice}", stacklevel=1
        )
