"""Defines a dataset as settings that open into random-access sources of NumPy examples."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from twinstep.contracts.draws import Draws

Batch = dict[str, Any]
"""Holds arrays by name, each with a leading axis of examples."""

Facts = Mapping[str, Any]
"""Holds what models need to know of the data, as JSON, such as `channels` and `num_classes`."""


class Source(Protocol):
    """Reads the examples of one split by index. It is pickled for loader workers.

    A source that is slow to read at random may have a method `epoch_order`, which training then
    calls in the place of `twinstep.datasets.shuffled`. One whose examples differ in shape has the
    attribute `buckets`, a `twinstep.datasets.Buckets`, and is read one bucket at a time. One whose
    values depend on the training data has a method `as_trained(facts)`, which `eval` calls.
    """

    def __len__(self) -> int:
        """Returns the number of examples."""

    def read(self, indices: np.ndarray, draws: Draws) -> Batch:
        """Returns the examples at `indices`. Augmentation takes its randomness from `draws`."""


class Reading(Protocol):
    """Is one rank's pass through a `Streamed`."""

    def take(self, step: int, phase: str, wanted: np.ndarray) -> Any:
        """Returns the keys for `Source.read` of this rank's rows, among those that are `wanted`.

        `wanted` is a mask over the global batch. All ranks give the same one, for step after step.
        """

    def position(self) -> Any:
        """Returns the JSON from which this rank would continue."""

    def close(self) -> None: ...


class Streamed(Protocol):
    """Orders training examples from a position that is saved, and is the same on any layout."""

    @property
    def description(self) -> str: ...

    @property
    def is_indexed(self) -> bool:
        """Says whether `Data.train` holds all the examples by index."""

    def reading(self, rows: np.ndarray, batch_size: int, seed: int, position: Any) -> Reading:
        """Begins to read some rows of each global batch, from a position or with None anew."""

    def merged(self, positions: Sequence[Any]) -> Any:
        """Joins all ranks' positions into one, from which any number of ranks can continue."""

    def counts(self, position: Any) -> dict[str, float]:
        """Returns what is logged under `train/` of a merged position."""


@dataclass(frozen=True)
class Data:
    """Holds an opened dataset: its splits, its fingerprint and its facts."""

    train: Source
    """Reads the training examples."""
    val: Source | None
    """Reads the held-out examples. With None, the run is not evaluated."""
    fingerprint: str
    """Identifies the examples. It must change when they do, and not when their files only move."""
    facts: Facts = field(default_factory=dict)
    """Tells the model about the data."""
    parts: Mapping[str, str] = field(default_factory=dict)
    """Adds fingerprints of single parts, by the names with which a change is reported."""
    further: Mapping[str, Callable[[], Source | Mapping[str, Source]]] = field(default_factory=dict)
    """Opens further splits by name, such as `test`, for `eval --split` and for `eval.sets`.

    A split may come as several named sources, of which the first stands for the split.
    """
    datamodule: Any = None
    """Holds the `LightningDataModule` that the splits come from, if there is one."""
    val_is_test: bool = False
    """Says that `val` is the test split. No decision may then rest on its metrics."""
    val_sets: Mapping[str, Source] = field(default_factory=dict)
    """Adds held-out sources by name, which are evaluated along with `val`, as `eval_NAME/`."""
    only_held_out: bool = False
    """Tells a model's `prepare_data` that nothing will read `train`, so it need not be cached."""
    val_lacks_labels: bool = False
    """Says that `val` has none of the model's classes, so its `label_metrics` are left out."""
    stream: Streamed | None = None
    """Is set by Twinstep for streamed shards and for a mixture, and then orders the examples.

    For shards, `train` holds only a few examples by index. Training gives its `read` an array of
    opaque keys in the place of indices, which a source that wraps it must pass on as they are.
    """


class Dataset(ABC):
    """Holds a dataset's settings, and opens it.

    Subclass it as a frozen dataclass. The fields are the `dataset.*` keys.
    """

    def check(self) -> None:  # noqa: B027
        """Raises `UsageError` if the data is clearly absent.

        It must be quick, because it is called before a job is queued.
        """

    @abstractmethod
    def open(self) -> Data:
        """Opens the data, and returns its splits and facts. Every rank calls it."""


class Batches(Protocol):
    """Holds one rank's share of a sequence of batches, any of which can be read at any time."""

    def __len__(self) -> int: ...

    def __getitem__(self, number: int, /) -> Batch: ...


@dataclass(frozen=True)
class Place:
    """Says where a global batch lies in the data."""

    epoch: int
    number: int
    """Counts the epoch's earlier batches."""
    last: bool
    """Says whether the epoch ends with this batch."""
    size: int
    before: int
    """Counts the examples of all earlier batches, in this epoch and before it."""
    counts: Mapping[str, float] = field(default_factory=dict)
    """Holds what the data has counted up to this batch, to be logged under `train/`."""

    def epochs_done(self, steps_per_epoch: int | None) -> float:
        if self.last or not steps_per_epoch:
            return self.epoch + self.last
        done = self.epoch * steps_per_epoch + min(self.number + 1, steps_per_epoch)
        return done / steps_per_epoch


COLLATED = "_collated"
"""Names the entry of a batch that holds `Collated` micro-batches in the place of columns."""


@dataclass(frozen=True)
class Collated:
    """Holds one rank's micro-batch as the user's `collate_fn` returned it."""

    content: Any
    size: int
    """Counts its examples. With 0 it is a filler, which only keeps the rank in step."""


class Stream(Protocol):
    """Yields the training batches to the loop, in order, from the step that it starts at."""

    place: Place
    """Describes the batch that was yielded last."""

    def __next__(self) -> Batch: ...

    def position(self) -> Any:
        """Returns the JSON from which a stream continues, or None if the step says it all.

        All ranks must call it together.
        """
