"""Makes other data's labels follow the classes that a model was trained on."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from twinstep import terminal
from twinstep.contracts.data import Batch, Data, Facts, Source
from twinstep.contracts.draws import Draws, stable_hash
from twinstep.contracts.model import Definition
from twinstep.data.images.source import ImageSource
from twinstep.data.images.splits import UNLABELLED
from twinstep.data.images.transforms import Preprocessing
from twinstep.data.loaders.loader import Loader
from twinstep.errors import UsageError, listing


def lacks_labels(data: Data, trained: Facts, model: Definition) -> bool:
    """Says whether `val` is pictures without labels, although the model has classes.

    It raises `UsageError` unless the model says which of its metrics then mean nothing.
    """
    known = tuple(trained.get("class_names") or UNLABELLED)
    if not isinstance(data.val, ImageSource) or data.val.has_labels or known == UNLABELLED:
        return False
    if tuple(data.facts.get("class_names") or ()) == known and not getattr(
        data.train, "has_labels", False
    ):
        return False  # The dataset names classes, and gives its labels in a way of its own.
    if model.label_metrics is None:
        raise UsageError(
            "The held-out pictures have no labels, which the model's metrics may need. Sort them "
            f"into folders such as {listing(known, 3)}, or give them to `twinstep predict`. A "
            "model can list the metrics that need labels in `label_metrics`."
        )
    if model.label_metrics:
        terminal.warn(
            f"The held-out pictures have no labels, so {listing(model.label_metrics)} are left out."
        )
    return True


def _with_trained_range(data: Data, trained: Facts) -> Data:
    """Scales pictures of more than 8 bits as in training, and not by their own values."""
    val = data.val
    if not (isinstance(val, ImageSource) and val.measured_range and "preprocessing" in trained):
        return data
    pixel_range = Preprocessing.from_facts(trained).pixel_range
    if not pixel_range or pixel_range == val.target.pixel_range:
        return data
    terminal.say(f"As in training, {pixel_range[0]:g} becomes black and {pixel_range[1]:g} white.")
    target = replace(val.target, pixel_range=pixel_range)
    return replace(
        data,
        val=replace(val, target=target),
        facts={**data.facts, "preprocessing": target.as_fact()},
        fingerprint=f"{stable_hash(data.fingerprint, *pixel_range):016x}",
    )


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
    data = _with_trained_range(data, trained)
    here, known = data.facts.get("class_names"), trained.get("class_names")
    if not data.val or not here or not known or here == known:
        return data
    if isinstance(data.val, ImageSource) and not data.val.has_labels:
        return replace(data, facts={**data.facts, "class_names": known, "num_classes": len(known)})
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
