"""Describes one split as a `DataLoader` does: its examples, their order and their collation."""

import functools
import itertools
import sys
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from twinstep.config.kinds import derives_from, is_loader
from twinstep.contracts.draws import Draws, stable_hash
from twinstep.contracts.seeding import seeded
from twinstep.data.augmentation import Generators
from twinstep.data.collation import stacked, with_pictures_as_arrays
from twinstep.data.loaders.sampling import Order
from twinstep.data.loaders.torch_internals import set_worker_info
from twinstep.errors import UsageError

Collate = Callable[[Sequence[Any]], Any]


@dataclass(frozen=True, eq=False)
class Loader:
    """Holds a split. One with random access is also a `Source`, of its first epoch's examples."""

    dataset: Any
    order: Order
    collate_fn: Collate | None = None
    batch_size: int | None = None
    workers: int = 0
    worker_init_fn: Callable[[int], object] | None = None

    seeds_generators: ClassVar[bool] = True

    @classmethod
    def of(cls, found: Any, subject: str) -> "Loader":
        """Takes a torch `DataLoader` apart. `subject` says in errors where it came from."""
        if not is_loader(type(found)):
            raise UsageError(
                f"{subject} is a {type(found).__name__}. Twinstep takes a DataLoader, or for "
                "evaluation a list or a dictionary of them. Join datasets with ConcatDataset."
            )
        if not type(found).__iter__.__module__.startswith("torch"):
            raise UsageError(
                f"{subject} is a {type(found).__name__}, whose own __iter__ would never run. Move "
                "its work to the dataset or to a collate_fn."
            )
        if found.batch_sampler is None:
            raise UsageError(
                f"{subject} has batch_size=None, but Twinstep forms the batches, to split them "
                "among devices. Yield single examples, with a batch_size or a batch_sampler."
            )
        own_batches = found.batch_size is None
        order = Order(
            sampler=None if own_batches or is_iterable(found.dataset) else found.sampler,
            batch_sampler=found.batch_sampler if own_batches else None,
            drop_last=found.drop_last,
            generator=found.generator,
        )
        rest = found.collate_fn, found.batch_size, found.num_workers, found.worker_init_fn
        return cls(found.dataset, order, *rest)

    @property
    def is_stream(self) -> bool:
        return is_iterable(self.dataset)

    @functools.cached_property
    def generators(self) -> Generators:
        return Generators(self.dataset, self.collate_fn)

    def __bool__(self) -> bool:
        return self.is_stream or len(self) > 0

    def __len__(self) -> int:
        """Returns the number of examples in an epoch, or 0 for a stream that does not say."""
        if self.is_stream:
            return len(self.dataset) if isinstance(self.dataset, Sized) else 0
        return len(self.order.sampler if isinstance(self.order.sampler, Sized) else self._keys)

    def steps_per_epoch(self, batch_size: int) -> int | None:
        """Returns the first epoch's number of batches, or None if it is not known."""
        if self.order.batch_sampler is not None:
            return self.order.batch_count(self.dataset)
        sized = self.dataset if self.is_stream else self.order.sampler
        if not isinstance(sized, Sized):
            return None
        if len(sized) < (batch_size if self.order.drop_last else 1):
            raise UsageError(
                f"The batch size {batch_size} exceeds the {len(sized)} training examples, and "
                "the last batch is dropped. Use a smaller one, or drop_last=false."
            )
        return len(sized) // batch_size if self.order.drop_last else -(-len(sized) // batch_size)

    def own_batch_size(self) -> int | None:
        """Returns the loader's batch size, or the size of its batch sampler's first batch."""
        if self.order.batch_sampler is None:
            return self.batch_size
        return next((place.size for _, place in self.order.batches(self.dataset, 1, seed=0)), None)

    @functools.cached_property
    def _keys(self) -> list[Any]:
        # A sampler need not end, so it is followed only as far as the dataset is long.
        turns = self.order.batches(self.dataset, 1, seed=0)
        first = itertools.takewhile(lambda turn: turn[1].epoch == 0, turns)
        most = None if isinstance(self.order.sampler, Sized) else len(self.dataset)
        return [key for keys, _ in itertools.islice(first, most) for key in keys]

    def sample_keys(self, count: int) -> list[Any]:
        """Returns the keys of a few examples, which follow neither from a seed nor from a rank."""
        turns = itertools.islice(self.order.batches(self.dataset, 1, seed=0), count)
        keys = [key for keys, _ in turns for key in keys][:count]
        if not isinstance(self.dataset, Sized) or not all(type(each) is int for each in keys):
            return keys
        return np.linspace(
            0, len(self.dataset) - 1, min(count, len(self.dataset)), dtype=int
        ).tolist()

    def enter_worker(self, number: int, count: int, seed: int) -> None:
        """Sets a worker process up as a `DataLoader` does its own."""
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)
        own = stable_hash(seed, "worker", number)
        set_worker_info({"id": number, "num_workers": count, "seed": own, "dataset": self.dataset})
        if self.worker_init_fn:
            self.worker_init_fn(number)

    def read(self, indices: np.ndarray, draws: Draws) -> Any:
        if self.is_stream:
            raise UsageError("This needs random access to the data, which is an iterable dataset.")
        return self.collated([self._keys[index] for index in indices], draws)

    def collated(self, keys: Sequence[Any], draws: Draws, default: Collate = stacked) -> Any:
        """Reads and collates some examples, each with a seed that follows from its position."""
        seeds = draws.integers("augmentation", 2**63).tolist()
        return self.collate(self.generators.read(self.dataset, keys, seeds), seeds[0], default)

    def collate(self, examples: Sequence[Any], seed: int, default: Collate = stacked) -> Any:
        collate = self.collate_fn or default
        if collate is default or getattr(collate, "__module__", "").startswith("torch.utils.data"):
            return collate([with_pictures_as_arrays(each) for each in examples])
        with seeded(0):
            self.generators.seed(stable_hash(seed, "collate"))
            return collate(examples)


def is_iterable(dataset: Any) -> bool:
    """Says whether a dataset can only be iterated. torch's own inherit a `__getitem__`."""
    if derives_from(type(dataset), "torch.utils.data.dataset.IterableDataset"):
        return True
    random_access = hasattr(dataset, "__getitem__") and isinstance(dataset, Sized)
    return hasattr(dataset, "__iter__") and not random_access
