"""Learns scales and vocabularies from the training rows, and makes rows into vectors with them.

What is learnt of a column is a JSON object, and the fact `columns` lists them.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from twinstep_zoo.table.numbers import Numbers
from twinstep_zoo.table.settings import Settings
from twinstep_zoo.table.values import blanked, coded, words

Column = Mapping[str, Any]
_ROWS_FOR_WORDS = 100_000
# Further out, a value would overflow fp16 in the first layer.
_MOST_DEVIATIONS = 1000


def fitted(
    numbers: Numbers, name: str, kind: str, train: np.ndarray, settings: Settings
) -> Column | None:
    """Describes a column by its training rows, or returns None if they are all alike."""
    column = {"name": name, "kind": kind}
    if kind == "number":
        way_out = (
            "If that word marks missing values, list it in dataset.missing=[…]. If the column does "
            "not hold numbers, list it in dataset.categories=[…] or dataset.ignore=[…]."
        )
        values = numbers.read(name, way_out)[train]
        known = values[~np.isnan(values)]
        flagged = len(known) < len(values)
        if not len(known) or not (np.ptp(known) or flagged):
            return None
        scale = float(known.std()) if np.ptp(known) else 1.0
        return column | {"mean": float(known.mean()), "std": scale, "flags_missing": flagged}
    cells = blanked(numbers.sheet.columns[name].take(train), numbers.missing)
    if kind == "category":
        names, codes = coded(cells)
        commonest = np.argsort(-np.bincount(codes), kind="stable")[: settings.max_categories]
        return column | {"values": [names[code] for code in commonest]} if names[1:] else None
    rows = words(cells[:: len(cells) // _ROWS_FOR_WORDS + 1])
    counts = Counter(word for row in rows for word in row)
    return column | {"values": [word for word, _ in counts.most_common(settings.max_words)]}


def width_of(column: Column) -> int:
    return len(column["values"]) if "values" in column else 1 + int(column["flags_missing"])


@dataclass(frozen=True)
class Features:
    """Holds a sheet's inputs compactly, and spreads a batch's rows out into vectors."""

    width: int
    numbers: np.ndarray
    """Holds the standardised values and the flags for missing ones, which lead each vector."""
    categories: np.ndarray
    """Holds the place of each category's 1 in the vector. It is `width` for an unseen one."""
    texts: Sequence[tuple[pa.Array, Mapping[str, int]]]
    """Holds each text column's cells, and the place of each word."""

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        vectors = np.zeros((len(rows), self.width + 1), np.float32)
        vectors[:, : self.numbers.shape[1]] = self.numbers[rows]
        np.put_along_axis(vectors, self.categories[rows], 1, axis=1)
        for cells, places in self.texts:
            for vector, row in zip(vectors, words(cells.take(rows)), strict=True):
                if found := [places[word] for word in row if word in places]:
                    vector[found] = len(found) ** -0.5
        return np.ascontiguousarray(vectors[:, :-1])


def encoded(numbers: Numbers, columns: Sequence[Column]) -> Features:
    """Encodes a sheet as the training rows were. It may have its columns in another order."""
    sheet, width = numbers.sheet, sum(map(width_of, columns))
    scaled, categories, texts = [], [], []
    start = sum(width_of(column) for column in columns if column["kind"] == "number")
    for name, column in zip(sheet.require_all([c["name"] for c in columns]), columns, strict=True):
        if column["kind"] == "number":
            values = (numbers.read(name) - column["mean"]) / column["std"]
            limited = np.nan_to_num(values).clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
            scaled += [limited.astype(np.float32), *[np.isnan(values)] * column["flags_missing"]]
            continue
        cells = blanked(sheet.columns[name], numbers.missing)
        places = {value: place for place, value in enumerate(column["values"], start)}
        start += len(places)
        if column["kind"] == "text":
            texts.append((cells, places))
        else:
            names, codes = coded(cells)
            categories.append(
                np.array([places.get(each, width) for each in names], np.int32)[codes]
            )

    def matrix(arrays: list[np.ndarray], dtype: type) -> np.ndarray:
        return np.stack(arrays, 1, dtype=dtype) if arrays else np.zeros((len(sheet), 0), dtype)

    return Features(width, matrix(scaled, np.float32), matrix(categories, np.int32), texts)
