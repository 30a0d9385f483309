"""Calls the `collate_fn` that a mixture's sources share once for each batch."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import numpy as np

from twinstep.contracts.data import Source
from twinstep.contracts.draws import Draws
from twinstep.data.loaders.loader import Collate, Loader
from twinstep.errors import UsageError


@dataclass(frozen=True)
class SharedCollation:
    collating: Loader
    uncollated: Mapping[str, Loader]
    """Holds for each source a loader that reads a list of examples."""

    def batch(self, examples: list[Any], draws: Draws) -> Any:
        return self.collating.collate(examples, int(draws.integers("augmentation", 2**63)[0]))

    def examples(self, source: str, keys: np.ndarray, draws: Draws) -> list[Any]:
        return self.uncollated[source].read(keys, draws)


def shared_collation(sources: Mapping[str, Source]) -> SharedCollation | None:
    """Returns None if no source has a `collate_fn`, and refuses sources that differ in theirs."""
    loaders = {n: e for n, e in sources.items() if isinstance(e, Loader) and _own_function(e)}
    if not loaders:
        return None
    first, collating = next(iter(loaders.items()))
    for name in sources:
        if name not in loaders or not _are_alike(collating.collate_fn, loaders[name].collate_fn):
            raise UsageError(
                f"The source {first} has a collate_fn, and {name} has "
                f"{'another' if name in loaders else 'none'}. One batch holds examples of both, so "
                "give all sources the same function, or move its work to the dataset."
            )
    return SharedCollation(collating, {n: replace(e, collate_fn=list) for n, e in loaders.items()})


def _own_function(loader: Loader) -> bool:
    module = getattr(loader.collate_fn, "__module__", "")
    return loader.collate_fn is not None and not module.startswith("torch.utils.data")


def _are_alike(ours: Collate | None, theirs: Collate | None) -> bool:
    """Compares by value, since each source builds its own partial, closure or object."""
    try:
        return ours is theirs or cloudpickle.dumps(ours) == cloudpickle.dumps(theirs)
    except (pickle.PicklingError, TypeError):
        return False
