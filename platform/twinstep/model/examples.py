"""Keeps the shapes of a batch among the facts, for a model that is built or used without data."""

from dataclasses import replace

import numpy as np

from twinstep.contracts.data import Batch, Data, Facts
from twinstep.contracts.draws import Draws
from twinstep.contracts.model import Definition
from twinstep.data.sample import sample_batch
from twinstep.errors import UsageError

COLUMNS = "batch_columns"
"""Names the fact that gives each column's type, followed by the shape of one example."""
TEXT = "text"


def with_columns(data: Data) -> Data:
    """Adds the fact `batch_columns`, unless trained weights have brought it."""
    if COLUMNS in data.facts:
        return data
    columns = {
        name: [TEXT] if column.dtype.kind == "U" else [column.dtype.name, *column.shape[1:]]
        for name, column in sample_batch(data.train).items()
    }
    return replace(data, facts={**data.facts, COLUMNS: columns})


def example_batch(facts: Facts, rows: int = 2) -> Batch:
    """Returns a batch of zeros. Text has an empty row, as on JAX's devices.

    There are two rows by default, because many models would squeeze a single one away.
    """
    if COLUMNS not in facts:
        raise UsageError(
            "A Linen module's size follows from its input. Without the data, give each column's "
            f"type and shape, as in +declared.facts.{COLUMNS}.x=[float32,28,28]"
        )
    zeros = {
        name: np.zeros((rows, 0), "float32") if kind == TEXT else np.zeros((rows, *shape), kind)
        for name, (kind, *shape) in facts[COLUMNS].items()
    }
    return zeros | {"weight": np.ones(rows, np.float32)}


class KnowsColumns(Definition):
    """Gives a definition the fact `batch_columns`, in training, in exports and in `plan`."""

    def prepare_data(self, data: Data, backend: str = "lightning") -> Data:
        return with_columns(data)

    def outline(self, facts: Facts, draws: Draws) -> tuple[Facts, Batch] | None:
        # These are the facts of the built-in datasets of pictures, whose columns are known.
        if COLUMNS not in facts and {"image_size", "channels", "class_names"} <= facts.keys():
            image = ["uint8", *facts["image_size"], facts["channels"]]
            facts = {**facts, COLUMNS: {"image": image, "label": ["int32"]}}
        return (facts, example_batch(facts)) if COLUMNS in facts else None
