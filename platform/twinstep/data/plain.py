"""Adapts a user's dataset that is just a class with `split`, `__len__` and `__getitem__`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from twinstep.config.components import Component, locate
from twinstep.config.fields import fields_of
from twinstep.contracts.data import Batch, Data, Dataset
from twinstep.contracts.draws import Draws
from twinstep.data.in_memory import fingerprint
from twinstep.errors import UsageError

_SAMPLED = 32


def as_dataset(component: Component) -> Dataset:
    target = locate(component.target)
    if isinstance(target, type) and issubclass(target, Dataset):
        return component.build()
    if "split" not in fields_of(target):
        raise UsageError(
            f"dataset._target_={component.target} is not a twinstep.Dataset, so it must take "
            "the argument `split`, which is 'train' or 'val'."
        )
    return PlainDataset(component)


@dataclass(frozen=True)
class PlainDataset(Dataset):
    component: Component

    def open(self) -> Data:
        train, val = (Examples(self.component.build(split=name)) for name in ("train", "val"))
        # Reading everything could take hours, so a change shows only in the size or in a sample.
        sample = np.linspace(0, len(train) - 1, min(_SAMPLED, len(train))).astype(int)
        content = fingerprint(np.array([len(train)]), *train.stack(sample).values())
        return Data(train, val if len(val) else None, content, getattr(train.items, "facts", {}))


@dataclass(frozen=True)
class Examples:
    items: Sequence[Mapping[str, Any]]

    def __len__(self) -> int:
        return len(self.items)

    def read(self, indices: np.ndarray, draws: Draws) -> Batch:
        return self.stack(indices)

    def stack(self, indices: np.ndarray) -> Batch:
        examples = [self.items[int(index)] for index in indices]
        if not examples or not isinstance(examples[0], Mapping):
            raise UsageError(
                f"{type(self.items).__name__} must have examples, each a dictionary of arrays, "
                "as in {'image': …, 'label': …}."
            )
        return {name: np.stack([each[name] for each in examples]) for name in examples[0]}
