"""Twinstep's framework-free core. These names are what a model or a dataset is written against."""

from twinstep.data.dataset import Batch, Data, Dataset
from twinstep.data.draws import Draws
from twinstep.errors import UsageError
from twinstep.model.definition import Definition
from twinstep.model.outputs import Carry, Knobs, Ratio

__all__ = [
    "Batch",
    "Carry",
    "Data",
    "Dataset",
    "Definition",
    "Draws",
    "Knobs",
    "Ratio",
    "UsageError",
]
