"""Parses the cells of one annotation line, and names the file and the line in errors."""

import re
from pathlib import Path
from typing import NamedTuple

from twinstep import UsageError

# pandas writes 100000.0 and R writes 1e+05. A spreadsheet's 1.23E+08 has lost digits.
_WHOLE = re.compile(r"[0-9]{1,12}(\.0*)?|[0-9](\.[0-9]+)?e\+0[0-9]")


class Row(NamedTuple):
    path: Path
    number: int
    cells: list[str]

    def error(self, message: str) -> UsageError:
        return UsageError(f"{self.path}, line {self.number}: {message}")

    def cell(self, column: int) -> str:
        """Returns a cell, or "" if it is missing: editors drop empty cells at a line's end."""
        return self.cells[column] if column < len(self.cells) else ""

    def has_strand(self, column: int) -> bool:
        return self.cell(column) in ("+", "-", ".", "?")

    def has_span(self, column: int) -> bool:
        try:
            return bool(self.span(column))
        except UsageError:
            return False

    def sequence(self, column: int) -> str:
        if not self.cell(column):
            raise self.error(f"column {column + 1} should name a sequence, but is empty.")
        return self.cell(column)

    def strand(self, column: int) -> str:
        if self.cell(column) not in ("+", "-"):
            raise self.error(f"column {column + 1} should be + or -, not {self.cell(column)!r}.")
        return self.cell(column)

    def span(self, column: int, first_base: int = 1) -> tuple[int, int]:
        """Returns `column` and the next one as a 1-based, inclusive start and end."""
        start, end = (self._whole(self.cell(each), each) for each in (column, column + 1))
        if not 1 <= start + 1 - first_base <= end:
            raise self.error(
                f"{start} to {end} is not a valid span. Bases count from {first_base}, and the "
                "lower coordinate comes first on either strand."
            )
        return start + 1 - first_base, end

    def pairs(self, column: int) -> list[tuple[int, int]]:
        """Pairs up the comma-separated numbers in `column` with those in the next column."""
        first, second = (
            [self._whole(text, each) for text in self.cell(each).replace(",", " ").split()]
            for each in (column, column + 1)
        )
        if len(first) != len(second):
            raise self.error(
                f"columns {column + 1} and {column + 2} should list equally many positions, "
                f"not {len(first)} and {len(second)}."
            )
        return list(zip(first, second, strict=True))

    def _whole(self, text: str, column: int) -> int:
        if not _WHOLE.fullmatch(text) or not float(text).is_integer():
            raise self.error(f"column {column + 1} should hold a position, not {text!r}.")
        return int(float(text))
