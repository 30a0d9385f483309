"""Finds what a user's own dataset or `DataLoader` brings to a mixture, and what of it is lost."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from twinstep.contracts.data import Data, Facts, Source
from twinstep.data.loaders.loader import Loader
from twinstep.data.plain import Examples
from twinstep.errors import UsageError

_IN_ORDER = ("range", "SequentialSampler")
_SHUFFLED = ("Shuffled", "RandomSampler")


def check_order(data: Data) -> None:
    if data.datamodule or any(map(_has_own_order, (data.train, data.val))):
        raise UsageError(
            "A mixture orders the examples itself, so it cannot take a datamodule, an "
            "iterable dataset or a sampler. Use a dataset with __len__ and __getitem__."
        )


def _has_own_order(source: Source | None) -> bool:
    if not isinstance(source, Loader):
        return False
    sampler = source.order.sampler  # A stream has none, and nor has a loader with a batch sampler.
    return (
        type(sampler).__name__ not in (*_IN_ORDER, *_SHUFFLED)
        or getattr(sampler, "replacement", False)
        or len(sampler) != len(source.dataset)
    )


def warn_of_lost_settings(name: str, train: Source) -> None:
    if not isinstance(train, Loader):
        return
    settings = {
        f"batch_size={train.batch_size} (schedule.batch_size counts)": train.batch_size,
        "shuffle=False (every source is shuffled)": type(train.order.sampler).__name__ in _IN_ORDER,
        f"num_workers={train.workers} (dataset.workers counts)": train.workers,
        "worker_init_fn": train.worker_init_fn,
        "the dataset's set_epoch": hasattr(train.dataset, "set_epoch"),
    }
    if lost := [setting for setting, is_given in settings.items() if is_given]:
        warnings.warn(
            f"The source {name}: A mixture forms the training batches itself, so these have no "
            f"effect: {', '.join(lost)}.",
            stacklevel=1,
        )


def labelling(data: Data) -> Facts:
    """Returns what the labels mean, from the facts or else from torchvision's two attributes."""
    train = data.train
    found: Any = train.items if isinstance(train, Examples) else getattr(train, "dataset", None)
    while not hasattr(found, "classes") and hasattr(found, "dataset"):  # As a `Subset` has.
        found = found.dataset
    names = data.facts.get("class_names", getattr(found, "classes", None))
    known: dict[str, Any] = {}
    if isinstance(names, list | tuple | np.ndarray):
        known["classes"] = [str(name) for name in names]
        known["class_to_idx"] = {name: label for label, name in enumerate(known["classes"])}
    if isinstance(labels := getattr(found, "class_to_idx", None), Mapping):
        known["class_to_idx"] = {str(name): label for name, label in labels.items()}
    return known
