"""Reads numbers as spreadsheets format them, with either decimal mark."""

import contextlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from twinstep import UsageError
from twinstep_zoo.table.sheet import Sheet
from twinstep_zoo.table.values import Missing, blanked, flags, present

_MARKS = {"point": ".", "comma": ","}
_SAMPLED = 2000
_LARGEST = 1e100
_TIDYING = (
    (r"^'|^=\"(.*)\"$", r"\1"),  # A spreadsheet marks numbers as text so.
    ("[\u00a0\u202f\u2009]", " "),
    ("[\u2212\u2013]", "-"),
    (" *[$€£¥₹] *", ""),
    (r"^\((.*)\)$|^(.+)-$", r"-\1\2"),
    (r" *%$|^\+", ""),
)


def parsed(cells: pa.Array, mark: str) -> np.ndarray:
    """Returns the cells as float64, with NaN for each that is not a finite number."""
    values = None
    if mark == ".":
        with contextlib.suppress(pa.ArrowInvalid):
            values = _floats(cells, present(cells))
    values = _formatted(cells, mark) if values is None else values
    return np.where(np.abs(values) < _LARGEST, values, np.nan)


def _floats(cells: pa.Array, valid: np.ndarray) -> np.ndarray:
    return np.asarray(pc.if_else(pa.array(valid), cells, "nan").cast(pa.float64()))


def _formatted(cells: pa.Array, mark: str) -> np.ndarray:
    encoded = cells.dictionary_encode()
    texts, percent = encoded.dictionary, flags(pc.ends_with(encoded.dictionary, "%"))
    for pattern, replacement in _TIDYING:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    thousands = f"[{',' if mark == '.' else '.'} '\u2019]"
    whole = rf"(\d+|[1-9]\d{{0,2}}({thousands}\d{{2,3}})*{thousands}\d{{3}})"
    number = rf"^-?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"
    valid = flags(pc.match_substring_regex(texts, number))
    texts = pc.replace_substring(pc.replace_substring_regex(texts, thousands, ""), mark, ".")
    values = _floats(texts, valid) / np.where(percent, 100, 1)
    return np.asarray(values[encoded.indices.to_numpy()])


def sampled(cells: pa.Array) -> pa.Array:
    """Returns some evenly spread cells that are not empty."""
    rows = np.flatnonzero(present(cells))
    return cells.take(rows[:: len(rows) // _SAMPLED + 1])


def _shown_mark(cells: pa.Array) -> str | None:
    """Returns the decimal mark under which more of the cells are numbers, if there is one."""
    marked = sampled(cells.filter(pc.or_(*(pc.match_substring(cells, m) for m in ".,"))))
    point, comma = (np.isfinite(parsed(marked, mark)).sum() for mark in ".,")
    return None if point == comma else "." if point > comma else ","


@dataclass(frozen=True)
class Numbers:
    """Reads a sheet's columns as numbers."""

    sheet: Sheet
    missing: Missing
    decimal: str | None = None
    """Is the decimal mark's name, if the user has given it."""
    fallback: str | None = None
    """Is its name for a sheet whose numbers do not show it."""

    def cells(self, name: str) -> pa.Array:
        return blanked(self.sheet.columns[name], self.missing, numeric=True)

    def is_numeric(self, name: str) -> bool:
        """Says whether most of a column's values are numbers."""
        cells = sampled(self.cells(name))
        found = np.isfinite(parsed(cells, ".")) | np.isfinite(parsed(cells, ","))
        return bool(2 * found.sum() > len(found))

    def read(self, name: str, way_out: str = "") -> np.ndarray:
        """Returns a column with NaN where it is missing. Any other word raises `UsageError`."""
        cells = self.cells(name)
        values = parsed(cells, self._mark(name, cells))
        if len(strays := np.flatnonzero(np.isnan(values) & present(cells))):
            others = f", nor are {len(strays) - 1:,} more of its cells" * (len(strays) > 1)
            raise UsageError(
                f"{self.sheet.where(strays[0])}: {cells[strays[0]].as_py()[:40]!r} in the column "
                f"{name!r} is not a number{others}. Correct or empty the cell. {way_out}".strip()
            )
        return values

    def _mark(self, name: str, cells: pa.Array) -> str:
        if mark := _MARKS.get(self.decimal or "") or _shown_mark(cells):
            return mark
        delimiters = {origin.delimiter for origin in self.sheet.origins}
        point = parsed(cells, ".")
        if delimiters == {None} or not flags(pc.match_substring_regex(cells, "[.,]")).any():
            return "."
        if mark := self._mark_elsewhere or _MARKS.get(self.fallback or ""):
            return mark
        # Where the comma is the decimal mark, spreadsheets put semicolons or tabs between cells.
        doubtful = "[.,]" if ";" in delimiters else ","
        rows = np.flatnonzero(flags(pc.match_substring_regex(cells, doubtful)) & np.isfinite(point))
        if delimiters == {","} or not len(rows):
            return "."
        raise UsageError(
            f"{self.sheet.where(rows[0])}: {cells[rows[0]].as_py()!r} in the column {name!r} may "
            "have decimals or thousands. Save it without thousands separators, or train with "
            "dataset.decimal=point or dataset.decimal=comma."
        )

    @cached_property
    def _mark_elsewhere(self) -> str | None:
        numeric = filter(self.is_numeric, self.sheet.columns)
        marks = {_shown_mark(self.sheet.columns[name]) for name in numeric} - {None}
        return marks.pop() if len(marks) == 1 else None
