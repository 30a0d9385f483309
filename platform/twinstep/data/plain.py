"""Adapts a user's dataset that is just a class with `split`, `__len__` and `__getitem__`."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from twinstep.config.components import Component, locate
from twinstep.config.fields import fields_of
from twinstep.config.kinds import is_datamodule, overrides
from twinstep.contracts.data import Batch, Data, Dataset
from twinstep.contracts.draws import Draws
from twinstep.contracts.hooks import Once
from twinstep.contracts.seeding import built_with_seed, seeded
from twinstep.contracts.trees import flattened
from twinstep.data.augmentation import Generators
from twinstep.data.collation import stacked
from twinstep.data.in_memory import fingerprint
from twinstep.data.loaders.datamodules import Built
from twinstep.data.loaders.loader import is_iterable
from twinstep.data.loaders.splits import as_loader, opened
from twinstep.errors import UsageError
from twinstep.host import opened_files

_SAMPLED, _REPEATED = 32, 4


def as_dataset(
    component: Component, seed: int | None = 0, once: Once | None = None, bare: bool = False
) -> Dataset:
    """With `bare`, a class may have no splits. Its examples are then the split `train`."""
    target = locate(component.target)
    if isinstance(target, type) and issubclass(target, Dataset):
        return component.build()
    if is_datamodule(target) or overrides(target, "train_dataloader"):
        return Built(component, seed, once)
    if "split" in fields_of(target):
        return PlainDataset(component, seed)
    if isinstance(target, type) and not bare:
        raise UsageError(
            f"dataset._target_={component.target} is not a twinstep.Dataset or a datamodule, so it "
            "must take the argument `split`, which is 'train' or 'val'. Or name each split's class "
            "in dataset.train._target_ and dataset.val._target_."
        )
    return Built(component, seed, once)


@dataclass(frozen=True)
class PlainDataset(Dataset):
    component: Component
    seed: int | None

    def open(self) -> Data:
        with opened_files.watching() as paths:
            train, val = (self._split(name) for name in ("train", "val"))
            further = {name: functools.partial(self._split, name) for name in _further(train)}
            if not (isinstance(train, Examples) and isinstance(val, Examples)):
                return opened(train, val, further, paths | self._texts())
            with seeded(0):  # An example may be augmented at random, and must not follow the seed.
                content = train.fingerprint()
                parts = {"the held-out data": val.fingerprint() if len(val) else "none"}
            _warn_of_overlap(train, val)
        if not train.generators.repeats(train.items, range(min(len(train), _REPEATED))):
            content, parts = fingerprint(np.array([len(train)])), {}
        parts |= opened_files.digests(paths | self._texts())
        facts = getattr(train.items, "facts", {})
        return Data(train, val if len(val) else None, content, facts, parts, further)

    def _texts(self) -> set[str]:
        """Lists the settings that may name a file, since native libraries open files unseen."""
        return {each for each in self.component.settings.values() if isinstance(each, str)}

    def _split(self, name: str) -> Any:
        """Builds each split from the same seed, so that both make the same random division."""
        items = built_with_seed(self.seed, lambda: self.component.build(split=name))
        return as_loader(items, name) if is_iterable(items) else Examples(items)


@dataclass(frozen=True)
class Examples:
    items: Sequence[Any]

    seeds_generators: ClassVar[bool] = True

    def __len__(self) -> int:
        return len(self.items)

    @functools.cached_property
    def generators(self) -> Generators:
        return Generators(self.items)

    def read(self, indices: np.ndarray, draws: Draws) -> Any:
        seeds = draws.integers("augmentation", 2**63).tolist()
        return self._stacked(self.generators.read(self.items, indices.tolist(), seeds))

    def fingerprint(self) -> str:
        """Hashes the size and a sample of the examples, since reading all could take hours."""
        sample = np.linspace(0, len(self) - 1, min(_SAMPLED, len(self))).astype(int)
        return fingerprint(np.array([len(self)]), *self.stack(sample).values())

    def stack(self, indices: np.ndarray) -> Batch:
        batch = self._stacked([self.items[int(index)] for index in indices])
        return {name: np.asarray(column) for name, column in flattened(batch).items()}

    def _stacked(self, examples: list[Any]) -> Any:
        if not examples:
            raise UsageError(f"{type(self.items).__name__} has no examples.")
        first = examples[0]
        if not isinstance(first, Mapping) or not all(map(_is_numeric, first.values())):
            return stacked(examples)
        # In a dictionary of numbers, a tuple is one more array.
        return stacked([{name: np.asarray(each[name]) for name in first} for each in examples])


def _further(train: Any) -> list[str]:
    """Names the other splits, which the class may list in an attribute `splits`."""
    listed = getattr(train.items if isinstance(train, Examples) else train.dataset, "splits", ())
    names = [n for n in listed if isinstance(n, str)] if isinstance(listed, list | tuple) else []
    return [name for name in names or ["test"] if name not in ("train", "val")]


def _is_numeric(value: Any) -> bool:
    try:
        return np.asarray(value).dtype.kind in "biuf"
    except ValueError:
        return False


def _warn_of_overlap(train: Examples, val: Examples) -> None:
    if (count := min(len(train), len(val), _SAMPLED)) < 2:
        return
    first, second = (each.stack(np.arange(count)) for each in (train, val))
    largest = max(first, key=lambda name: first[name].nbytes)
    if np.array_equal(first[largest], second.get(largest, ())):
        warnings.warn(
            f"The first {count} held-out examples repeat the first training examples. Both splits "
            "are built from the same seed, so random data needs a generator for each split.",
            stacklevel=1,
        )
