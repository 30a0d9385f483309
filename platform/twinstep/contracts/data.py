"""What a dataset is: settings that open into random-access sources of NumPy examples."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from twinstep.contracts.draws import Draws

Batch = dict[str, Any]
"""Arrays by name, each with a leading axis of examples."""

Facts = Mapping[str, Any]
"""What models need to know of the data, as JSON: `channels`, `num_classes`, `class_names`…"""


class Source(Protocol):
    """One split. It is pickled for loader workers.

    One that is slow to read at random may have a method `epoch_order`, which training then calls
    in the place of `twinstep.data.order.shuffled`. One whose examples differ in shape has the
    attribute `buckets`, a `twinstep.data.buckets.Buckets`, and is read one bucket at a time.
    """

    def __len__(self) -> int: ...

    def read(self, indices: np.ndarray, draws: Draws) -> Batch:
        """The examples at `indices`. Augmentation takes its randomness from `draws`."""


@dataclass(frozen=True)
class Data:
    train: Source
    val: Source | None
    fingerprint: str
    """Changes when the examples do, and not when they only move."""
    facts: Facts = field(default_factory=dict)


class Dataset(ABC):
    """Subclasses are frozen dataclasses, whose fields are the `dataset.*` keys."""

    def check(self) -> None:  # noqa: B027
        """Raises `UsageError` if the data is plainly absent. Quick, as it precedes queueing."""

    @abstractmethod
    def open(self) -> Data: ...


class Batches(Protocol):
    """One rank's share of a sequence of batches, any of which can be read at any time."""

    def __len__(self) -> int: ...

    def __getitem__(self, number: int, /) -> Batch: ...


class Stream(Protocol):
    """The training batches as the loop sees them: in order, from the step that it starts at."""

    def __next__(self) -> Batch: ...
