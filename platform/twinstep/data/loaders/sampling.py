"""Follows a user's sampler through the epochs, alike on every rank and in every attempt."""

import copy
import itertools
import sys
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from twinstep.config.kinds import derives_from
from twinstep.contracts.data import Place
from twinstep.contracts.draws import stable_hash
from twinstep.contracts.seeding import seeded
from twinstep.data.augmentation import reachable
from twinstep.errors import UsageError

Turn = tuple[list[Any], Place]
"""Holds the keys of a global batch's examples, and its place."""

_BATCHES_AT_ONCE = 256
_DATASET, _DISTRIBUTED = "torch.utils.data.dataset.Dataset", "torch.utils.data.distributed"


@dataclass(frozen=True)
class Shuffled:
    """Samples each index once, in an order that NumPy's global generator decides."""

    size: int

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[int]:
        return map(int, np.random.permutation(self.size))


@dataclass(frozen=True, eq=False)
class Order:
    """Holds what decides the order of a loader's examples. A stream has neither sampler."""

    sampler: Any = None
    batch_sampler: Any = None
    drop_last: bool = False
    generator: Any = None

    def __post_init__(self) -> None:
        _cover_all_ranks(self.sampler)
        _cover_all_ranks(getattr(self.batch_sampler, "sampler", None))

    @property
    def is_regular(self) -> bool:
        """Says whether all epochs are equally long, and none depends on those before it."""
        kind = type(self.sampler)
        known = kind in (range, list, Shuffled) or kind.__module__ == "torch.utils.data.sampler"
        return known and getattr(self.sampler, "generator", None) is None

    def batch_count(self, dataset: Any) -> int | None:
        """Returns how many batches the batch sampler gives at first, or None if it never ends."""
        if isinstance(self.batch_sampler, Sized):
            return len(self.batch_sampler)
        turns = itertools.islice(self.batches(dataset, 1, seed=0), len(dataset))
        return next((place.number + 1 for _, place in turns if place.last), None)

    def batches(self, dataset: Any, size: int, seed: int, start: int = 0) -> Iterator[Turn]:
        """Yields the batches of all epochs from number `start` on.

        A sampler that may have a state of its own is followed from the beginning.
        """
        order, first, before = self._fresh(dataset), 0, 0
        if self.is_regular and start:
            examples = len(self.sampler) - (len(self.sampler) % size if self.drop_last else 0)
            first, start = divmod(start, -(-examples // size))
            before = first * examples
        for epoch in itertools.count(first):
            marked = itertools.chain(order.epoch(size, seed, epoch), [None])
            for number, (keys, following) in enumerate(itertools.pairwise(marked)):
                assert keys is not None
                if (start := start - 1) < 0:
                    yield keys, Place(epoch, number, following is None, len(keys), before)
                before += len(keys)
            if not before:
                return

    def epoch(self, size: int, seed: int, epoch: int) -> Iterator[list[Any]]:
        """Yields the batches of one epoch, and so advances a sampler that has a state."""
        inner = getattr(self.batch_sampler, "sampler", None)
        for sampler in (self.sampler, self.batch_sampler, inner):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)  # type: ignore[union-attr]
        batches = self._batches(size)
        for piece in itertools.count():
            # A sampler draws as it goes, so it runs only while the generators are seeded for it.
            with seeded(stable_hash(seed, "sampler", epoch, piece)):
                found = list(itertools.islice(batches, _BATCHES_AT_ONCE))
            if epoch and not piece and not found:
                raise UsageError(f"The sampler gives no batch in epoch {epoch}. It must restart.")
            yield from found
            if len(found) < _BATCHES_AT_ONCE:
                return

    def _batches(self, size: int) -> Iterator[list[Any]]:
        if self.generator is not None:
            # A DataLoader first draws its workers' seed, so this keeps the order that it gives.
            sys.modules["torch"].tensor(0).random_(generator=self.generator)
        if self.batch_sampler is not None:
            yield from filter(None, map(list, self.batch_sampler))
            return
        keys = iter(self.sampler)
        while len(batch := list(itertools.islice(keys, size))) >= (size if self.drop_last else 1):
            yield batch

    def _fresh(self, dataset: Any) -> "Order":
        """Returns a copy whose samplers are as they were built. Datasets are not copied."""
        if self.is_regular:
            return self
        datasets = [each for each in reachable([self]) if derives_from(type(each), _DATASET)]
        return copy.deepcopy(self, {id(each): each for each in (dataset, *datasets)})


def _cover_all_ranks(sampler: Any) -> None:
    """Makes torch's `DistributedSampler` give the whole dataset, since batches are split later."""
    if getattr(getattr(type(sampler), "__iter__", None), "__module__", "") == _DISTRIBUTED:
        count = len(sampler.dataset)
        vars(sampler).update(rank=0, num_replicas=1, num_samples=count, total_size=count)
