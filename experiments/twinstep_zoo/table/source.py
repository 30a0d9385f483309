"""Reads one split of a table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from twinstep import Batch, Draws, Facts, UsageError
from twinstep_zoo.table.features import Features, encoded
from twinstep_zoo.table.numbers import Numbers
from twinstep_zoo.table.target import labels_of
from twinstep_zoo.table.values import blanked


@dataclass(frozen=True)
class Rows:
    """Is the `Source` of some of a sheet's rows. The splits share the sheet and its features."""

    numbers: Numbers
    features: Features
    target: str
    rows: np.ndarray
    labels: np.ndarray
    """Holds each of the split's rows' class number, or its standardised value."""

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, indices: np.ndarray, draws: Draws) -> Batch:
        return {"features": self.features[self.rows[indices]], "label": self.labels[indices]}

    def cells(self, name: str) -> Sequence[str]:
        """Returns any column's text for each of the split's rows. A missing value is empty."""
        sheet = self.numbers.sheet
        cells = sheet.columns[sheet.require_all([name])[0]].take(self.rows)
        texts: list[str] = blanked(cells, self.numbers.missing).to_pylist()
        return texts

    def as_trained(self, facts: Facts) -> Self:
        """Returns the rows with a trained model's scales, vocabularies and classes."""
        if "task" not in facts:
            raise UsageError("The model was not trained on a table. Name data of its own kind.")
        numbers = replace(self.numbers, sheet=self.numbers.sheet.take(self.rows))
        features = encoded(numbers, facts.get("columns", ()))
        labels = labels_of(numbers, self.target, facts)
        return type(self)(numbers, features, self.target, np.arange(len(self)), labels)
