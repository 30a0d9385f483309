"""Defines the `dataset.*` keys that every dataset has."""

from dataclasses import dataclass
from typing import Annotated, Any

from twinstep.config.components import Component
from twinstep.config.fields import fields_of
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
    def supplied_to(cls, target: Any) -> tuple[str, ...]:
        """Names `split`, by which a plain class is asked for each of its splits."""
        is_dataset = isinstance(target, type) and issubclass(target, Dataset)
        is_plain = not is_dataset and not is_datamodule(target) and "split" in fields_of(target)
        return ("split",) if is_plain else ()

    @classmethod
    def shared_with(cls, target: Any) -> tuple[str, ...]:
        """Names `workers`, if a datamodule or a factory has an argument of that name."""
        return (
            ("workers",) if is_written_for_hydra(target) and "workers" in fields_of(target) else ()
        )
