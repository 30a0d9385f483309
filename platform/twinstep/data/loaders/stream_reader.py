"""Reads one reader's part of an iterable dataset. Each worker of each rank is a reader."""

import contextlib
import copy
import itertools
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from twinstep.contracts.data import Collated
from twinstep.contracts.draws import stable_hash
from twinstep.contracts.seeding import seed_global_generators, seeded
from twinstep.data.augmentation import Generators
from twinstep.data.collation import digest, stacked
from twinstep.data.loaders.batching import Batching
from twinstep.data.loaders.loader import Loader, is_iterable
from twinstep.data.loaders.torch_internals import worker_info
from twinstep.errors import UsageError
from twinstep.host import plain_data

_END: Any = object()
_PROBED = 4


class Part(NamedTuple):
    """Says which of `readers` this one is, and who divides the examples among them."""

    number: int = 0
    readers: int = 1
    by_dataset: bool = True
    """Says that the dataset does, by `get_worker_info`. Otherwise readers skip others' blocks."""


class Cursor(NamedTuple):
    """Marks a reader's position in an epoch."""

    taken: int = 0
    state: str | None = None
    """Holds the dataset's own `state_dict`, if it has one."""
    upcoming: str | None = None
    """Holds the digest of the next example, by which a resumed stream is checked."""


@dataclass(frozen=True)
class Block:
    """Holds one rank's examples of a step: as micro-batches, or as one batch that is padded."""

    parts: list[Collated]
    cursor: Cursor = Cursor()  # noqa: RUF009

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)


class _Pass:
    """Iterates once over a copy of a dataset, so that no epoch depends on those before it."""

    def __init__(self, loader: Loader, part: Part, seed: int, epoch: int, own: int = 0) -> None:
        """Takes as `own` what sets this reader's random numbers apart from the others'."""
        self.dataset, self.taken = (dataset := _copied(loader.dataset)), 0
        self._seed, self._own = stable_hash(seed, "stream", epoch), own
        told = part if part.by_dataset else Part()
        self._info = {"id": told.number, "num_workers": told.readers, "dataset": dataset}
        self._info["seed"] = self._seed % 2**62 + own
        self._generators = Generators(dataset)
        self._examples: Iterator[Any] | None = None
        self._peeked: list[Any] = []
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        with worker_info(self._info), seeded(0):
            self._generators.seed(self._seed)
            if loader.worker_init_fn:
                seed_global_generators(self._info["seed"])
                loader.worker_init_fn(self._info["id"])
        self._states = self._generators.states()

    def take(self, count: int) -> list[Any]:
        """Returns the next `count` examples, or as many as are left."""
        self.peek(count)
        found, self._peeked = self._peeked[:count], self._peeked[count:]
        self.taken += len(found)
        return found

    def peek(self, count: int) -> list[Any]:
        self._generators.restore(self._states)  # Another pass or split may share them.
        with worker_info(self._info), seeded(0):
            while len(self._peeked) < count:
                # All readers begin from one seed, which may shuffle the files that they divide.
                index = self.taken + len(self._peeked)
                seed_global_generators(stable_hash(self._seed, index, index and self._own))
                if self._examples is None:
                    self._examples = iter(self.dataset)
                if (example := next(self._examples, _END)) is _END:
                    self._examples = iter(())
                    break
                self._peeked.append(example)
        self._states = self._generators.states()
        return self._peeked[:count]

    def skip_to(self, index: int) -> None:
        while self.taken < index and self.take(min(256, index - self.taken)):
            pass

    def load(self, cursor: Cursor) -> None:
        self.dataset.load_state_dict(plain_data.from_text(cursor.state or ""))
        self.taken = cursor.taken

    def cursor(self) -> Cursor:
        stateful = hasattr(self.dataset, "state_dict") and hasattr(self.dataset, "load_state_dict")
        state = plain_data.as_text(self.dataset.state_dict()) if stateful else None
        return Cursor(self.taken, state, digest(self.peek(1)))


def first_examples(loader: Loader, count: int, part: Part | None = None) -> list[Any]:
    """Returns the first examples of a worker's part, which may be empty, or else of the whole."""
    if not (found := _Pass(loader, part or Part(), seed=0, epoch=0).take(count)) and not part:
        raise UsageError(f"{type(loader.dataset).__name__} gives this process no examples.")
    return found


class StreamReader:
    def __init__(self, loader: Loader, batching: Batching, samples: int | None = None) -> None:
        """With `samples`, an epoch ends where the batches of all ranks would hold that many."""
        self._loader, self._batching = loader, batching
        self._left = samples or sys.maxsize
        self._size = batching.share.batch_size // batching.share.ranks
        self._seed = batching.seed if batching.purpose == "train" else 0

    def enter_worker(self, number: int, count: int) -> None:
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)

    def probe(self) -> list[str]:
        """Returns digests of the first examples that each of two workers would get."""
        return [digest(first_examples(self._loader, _PROBED, Part(n, 2))) for n in range(2)]

    def has_examples(self, part: Part) -> bool:
        return bool(first_examples(self._loader, 1, part))

    def filler(self) -> Block:
        """Returns a block without real examples, for a rank whose part has run out."""
        parts = self._collated(first_examples(self._loader, 1), seed=0)
        return Block([Collated(part.content, 0) for part in parts])

    def start(self, part: Part, epoch: int, cursor: Cursor) -> None:
        """Goes to `cursor` by the dataset's own state, or if that misses, by reading up to it."""
        self._part, self._epoch = part, epoch
        own = part.number if part.by_dataset else 0  # Readers that skip must see the same stream.
        if cursor.state:
            self._pass = _Pass(self._loader, part, self._seed, epoch, own)
            with contextlib.suppress(Exception):  # Hugging Face's fails for some shuffled streams.
                self._pass.load(cursor)
                if cursor.upcoming == digest(self._pass.peek(1)):
                    return
        self._pass = _Pass(self._loader, part, self._seed, epoch, own)
        self._pass.skip_to(cursor.taken)
        if not cursor.upcoming or cursor.upcoming == digest(self._pass.peek(1)):
            return
        warnings.warn(
            "THE STREAM HAS CHANGED, or is not repeatable: after as many examples as before, it "
            "gives another one than it did. The run continues, but not exactly.",
            stacklevel=1,
        )

    def next_block(self) -> Block | None:
        if not self._part.by_dataset:
            others = (self._part.number - self._pass.taken // self._size) % self._part.readers
            self._pass.skip_to(self._pass.taken + others * self._size)
        seed = stable_hash(self._seed, self._epoch, self._pass.taken, self._part.number)
        share = self._batching.share
        examples = self._pass.take(max(0, min(self._size, self._left - share.rank * self._size)))
        self._left -= share.batch_size
        if len(examples) < (self._size if self._loader.order.drop_last else 1):
            self._warn_of_own_count(self._pass.dataset)
            return None
        return Block(self._collated(examples, seed), self._pass.cursor())

    def _warn_of_own_count(self, used: Any) -> None:
        before, after = (getattr(each, "__dict__", {}) for each in (self._loader.dataset, used))
        counts = [n for n, v in before.items() if type(v) is int and after.get(n) == v + 1]
        if counts and not hasattr(used, "set_epoch"):
            warnings.warn(
                f"{type(used).__name__} counts its passes in `{counts[0]}`, but each epoch begins "
                "with a new copy of it. Give it a method set_epoch(epoch), which is called first.",
                stacklevel=1,
            )

    def _collated(self, examples: list[Any], seed: int) -> list[Collated]:
        batching, collate = self._batching, self._loader.collate
        if not batching.collate:
            size = self._size if batching.share.ranks > 1 else batching.padded(len(examples))
            padded = list(itertools.islice(itertools.cycle(examples), size))
            return [Collated(collate(padded, seed, stacked), len(examples))]
        size = self._size // batching.share.microbatches
        parts = [examples[first : first + size] for first in range(0, len(examples), size)]
        return [
            Collated(collate(part, seed + number, batching.collate), len(part))
            for number, part in enumerate(parts)
        ]


def _copied(value: Any, depth: int = 4) -> Any:
    """Copies an iterable with what iterating may change: its containers and inner iterables."""
    if isinstance(value, list | dict | set):
        return copy.copy(value)
    if isinstance(value, np.ndarray):  # Indices may be shuffled in place. The rest is data.
        return value.copy() if type(value) is np.ndarray and value.ndim == 1 else value
    if not (depth and is_iterable(value) and hasattr(value, "__dict__")):
        return value
    if isinstance(value, Iterator) and depth < 4:  # An open file cannot be copied.
        return value
    other = copy.copy(value)
    # A `__setstate__` may have given both the same dictionary, so it is replaced.
    other.__dict__ = {name: _copied(each, depth - 1) for name, each in vars(other).items()}
    return other
