"""Adapts a user's dataset that is just a class with `split`, `__len__` and `__getitem__`."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from twinstep.config.components import Component, locate
from twinstep.config.fields import fields_of
from twinstep.contracts.data import Batch, Data, Dataset
from twinstep.contracts.draws import Draws
from twinstep.contracts.seeding import built_with_seed, seeded
from twinstep.data.in_memory import fingerprint
from twinstep.errors import UsageError
from twinstep.host import opened_files

_SAMPLED = 32


def as_dataset(component: Component, seed: int | None = 0) -> Dataset:
    target = locate(component.target)
    if isinstance(target, type) and issubclass(target, Dataset):
        return component.build()
    if "split" not in fields_of(target):
        raise UsageError(
            f"dataset._target_={component.target} is not a twinstep.Dataset, so it must take "
            "the argument `split`, which is 'train' or 'val'."
        )
    return PlainDataset(component, seed)


@dataclass(frozen=True)
class PlainDataset(Dataset):
    component: Component
    seed: int | None

    def open(self) -> Data:
        with opened_files.watching() as paths:
            train, val = (self._split(name) for name in ("train", "val"))
            with seeded(0):  # An example may be augmented at random, and must not follow the seed.
                content = train.fingerprint()
                parts = {"the held-out data": val.fingerprint() if len(val) else "none"}
            _warn_of_overlap(train, val)
        # Native libraries open files unseen, but a setting often names them.
        paths.update(each for each in self.component.settings.values() if isinstance(each, str))
        facts = getattr(train.items, "facts", {})
        parts |= opened_files.digests(paths)
        return Data(train, val if len(val) else None, content, facts, parts)

    def _split(self, name: str) -> "Examples":
        """Builds each split from the same seed, so that both make the same random division."""
        return Examples(built_with_seed(self.seed, lambda: self.component.build(split=name)))


@dataclass(frozen=True)
class Examples:
    items: Sequence[Mapping[str, Any]]

    def __len__(self) -> int:
        return len(self.items)

    def read(self, indices: np.ndarray, draws: Draws) -> Batch:
        return self.stack(indices)

    def fingerprint(self) -> str:
        """Hashes the size and a sample of the examples, since reading all could take hours."""
        sample = np.linspace(0, len(self) - 1, min(_SAMPLED, len(self))).astype(int)
        return fingerprint(np.array([len(self)]), *self.stack(sample).values())

    def stack(self, indices: np.ndarray) -> Batch:
        examples = [self.items[int(index)] for index in indices]
        if not examples or not isinstance(examples[0], Mapping):
            raise UsageError(
                f"{type(self.items).__name__} must have examples, each a dictionary of arrays, "
                "as in {'image': …, 'label': …}."
            )
        return {name: np.stack([each[name] for each in examples]) for name in examples[0]}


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
