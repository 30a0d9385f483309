"""Makes other data's labels follow the classes that a model was trained on."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from twinstep.contracts.data import Batch, Data, Facts, Source
from twinstep.contracts.draws import Draws
from twinstep.data.loaders.loader import Loader
from twinstep.errors import UsageError, listing


def with_trained_classes(data: Data, trained: Facts) -> Data:
    """Makes the labels of `val` follow the class map among the `trained` facts.

    A source with the method `as_trained` is left to follow all of those facts by itself.
    """
    if follow := getattr(data.val, "as_trained", None):
        return replace(data, val=follow(trained), facts=trained)
    if data.facts.get("channels") != trained.get("channels"):
        raise UsageError(
            f"The data has {data.facts.get('channels')} channel(s), and the model was trained "
            f"on {trained.get('channels')}."
        )
    here, known = data.facts.get("class_names"), trained.get("class_names")
    if not data.val or not here or not known or here == known:
        return data
    if unknown := [name for name in here if name not in known]:
        raise UsageError(f"The model was trained without these classes: {listing(unknown)}.")
    if isinstance(data.val, Loader):
        raise UsageError(
            f"The data numbers its classes as {listing(here)}, and the model as {listing(known)}. "
            "A loader's labels cannot be renumbered, so give the dataset the same classes."
        )
    labels = np.array([known.index(name) for name in here], np.int32)
    facts = {**data.facts, "class_names": known, "num_classes": len(known)}
    return replace(data, val=_Relabelled(data.val, labels), facts=facts)


@dataclass(frozen=True)
class _Relabelled:
    source: Source
    labels: np.ndarray

    @property
    def buckets(self) -> Any:
        return getattr(self.source, "buckets", None)

    def __len__(self) -> int:
        return len(self.source)

    def read(self, indices: np.ndarray, draws: Draws) -> Batch:
        batch = self.source.read(indices, draws)
        return batch | {"label": self.labels[batch["label"]]}
