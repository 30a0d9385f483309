"""Defines the `dataset.*` keys that every dataset has."""

from dataclasses import dataclass
from typing import Annotated, Any

from twinstep.config.components import Component
from twinstep.config.fields import fields_of, variadic
from twinstep.config.kinds import is_datamodule, is_written_for_hydra
from twinstep.contracts.data import Dataset
from twinstep.contracts.settings import OPERATIONAL, Count


@dataclass(frozen=True, kw_only=True)
class DatasetConfig(Component):
    workers: Annotated[Count | None, OPERATIONAL] = 0
    """Sets the number of loader processes for each rank.

    Null takes a `DataLoader`'s `num_workers`, and is the default for data that may come in one.
    """

    @classmethod
    def schema_for(cls, target: Any) -> type[Component]:
        """Adds `shuffle` if Twinstep orders the examples, unless the target takes that key."""
        takes_it = "shuffle" in fields_of(target) or variadic(target)
        is_ours = _is_dataset(target) or cls.supplied_to(target)
        return OrderedDatasetConfig if is_ours and not takes_it else DatasetConfig

    @property
    def keeps_order(self) -> bool:
        """Says whether training takes the examples in the dataset's own order."""
        return False

    @classmethod
    def supplied_to(cls, target: Any) -> tuple[str, ...]:
        """Names `split`, by which a plain class is asked for each of its splits."""
        is_plain = not _is_dataset(target) and not is_datamodule(target)
        return ("split",) if is_plain and "split" in fields_of(target) else ()

    @classmethod
    def shared_with(cls, target: Any) -> tuple[str, ...]:
        """Names `workers`, if a datamodule or a factory has an argument of that name."""
        return (
            ("workers",) if is_written_for_hydra(target) and "workers" in fields_of(target) else ()
        )


@dataclass(frozen=True, kw_only=True)
class OrderedDatasetConfig(DatasetConfig):
    shuffle: bool = True
    """Shuffles the training examples anew in each epoch. With false they keep their order."""

    @property
    def keeps_order(self) -> bool:
        return not self.shuffle


def _is_dataset(target: Any) -> bool:
    return isinstance(target, type) and issubclass(target, Dataset)
