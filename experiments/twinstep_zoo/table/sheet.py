"""Holds a table's cells as text, with the file and the line that each row came from."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from twinstep import UsageError
from twinstep.errors import listing, suggest

MOST_BYTES = 2**30
MOST_CELLS = 100_000_000
MOST_COLUMNS = 10_000
TEXT = pa.large_string()


@dataclass(frozen=True)
class Origin:
    """Describes one file of a sheet."""

    name: str
    unit: str = "row"
    """Is what places in the file are counted in."""
    delimiter: str | None = None
    """Is None for a file whose numbers have a type."""


@dataclass(frozen=True)
class Sheet:
    name: str
    columns: Mapping[str, pa.Array]
    """Holds trimmed text and no nulls, in the file's order."""
    origins: Sequence[Origin]
    places: np.ndarray
    """Holds, for each row, the index of its origin and its line there."""
    unreadable: Sequence[str] = ()
    """Names the columns that hold lists, records or bytes."""

    def __len__(self) -> int:
        return len(self.places)

    def where(self, row: int) -> str:
        origin, line = self.origins[self.places[row, 0]], self.places[row, 1]
        return f"{origin.name}, {origin.unit} {line}"

    def take(self, rows: np.ndarray) -> Self:
        columns = {name: cells.take(rows) for name, cells in self.columns.items()}
        return replace(self, columns=columns, places=self.places[rows])

    def find(self, name: str) -> str | None:
        """Returns a column's name as this sheet spells it. Case and punctuation may differ."""
        if name in self.columns:
            return name
        alike = [each for each in self.columns if simplified(each) == simplified(name)]
        return alike[0] if len(alike) == 1 else None

    def require(self, name: str, key: str) -> str:
        """Finds the column that the setting `dataset.KEY` names, or raises `UsageError`."""
        if (found := self.find(name)) is not None:
            return found
        if name in self.unreadable:
            raise UsageError(f"dataset.{key}: {name} holds lists, records or bytes. Flatten it.")
        raise UsageError(
            f"dataset.{key}: {self.name} has no column {name!r}. {suggest(name, self.columns)}"
        )

    def require_all(self, names: Sequence[str]) -> list[str]:
        """Finds the columns that a trained model reads, or raises `UsageError`."""
        found = {name: self.find(name) for name in names}
        if absent := [name for name, each in found.items() if each is None]:
            raise UsageError(
                f"{self.name} has no column {listing(map(repr, absent))}, which the model reads. "
                f"It has: {listing(self.columns, 24)}. Add or rename the column."
            )
        return [each for each in found.values() if each is not None]


def plain_sheet(
    name: str, columns: Mapping[str, pa.Array], unreadable: Sequence[str] = ()
) -> Sheet:
    """Returns a sheet whose rows are counted from 1."""
    rows = np.arange(1, len(next(iter(columns.values()), ())) + 1)
    return Sheet(name, columns, [Origin(name)], np.stack([0 * rows, rows], 1), unreadable)


def joined(name: str, sheets: Sequence[Sheet]) -> Sheet:
    """Puts single files' rows one after another. Each must have the columns of the first."""
    first, *others = sheets
    if not others:
        return first
    for other in others:
        pairs = (first, other), (other, first)
        if odd := [each for a, b in pairs for each in a.columns if b.find(each) is None]:
            raise UsageError(
                f"Only one of {first.name} and {other.name} has the column {listing(odd)}. Give "
                "them the same columns, or make dataset.root one file."
            )
    columns = {
        column: pa.concat_arrays([each.columns[each.require(column, "root")] for each in sheets])
        for column in first.columns
    }
    places = np.concatenate([each.places + np.array([n, 0]) for n, each in enumerate(sheets)])
    return Sheet(name, columns, [each.origins[0] for each in sheets], places, first.unreadable)


def simplified(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFC", name)).casefold() or name


def column_names(where: object, header: Sequence[str]) -> list[str]:
    """Tidies a header's cells, names the empty ones by their place, and refuses repeats."""
    tidy = (" ".join(unicodedata.normalize("NFC", cell).split()) for cell in header)
    names = [name or f"unnamed_{place}" for place, name in enumerate(tidy, 1)]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise UsageError(f"{where} has two columns called {twice!r}. Rename one.")
    return names


def check_size(where: object, size: int = 0, rows: int = 0, columns: int = 0) -> None:
    """Refuses a table that is too large for every rank to hold."""
    for count, most, unit in (
        (size, MOST_BYTES, "bytes"),
        (columns, MOST_COLUMNS, "columns"),
        (rows * columns, MOST_CELLS, "cells"),
    ):
        if count > most:
            raise UsageError(
                f"{where} has {count:,} {unit}, and the limit is {most:,}, as a table is held in "
                "memory. Use fewer rows or columns."
            )
