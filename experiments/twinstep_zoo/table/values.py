"""Reads missing values, categories and words from cells."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_MISSING = ("na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "\\n", "?")
# These are also ordinary categories and classes.
_MISSING_AMONG_NUMBERS = ("none", "nil", "missing", "n.a.", ".", "-", "--", "\u2013", "\u2014")
UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
"""Lists the Thai, Japanese and Chinese characters, each of which counts as a word."""
_WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")


def flags(array: pa.Array) -> np.ndarray:
    return np.asarray(array.to_numpy(zero_copy_only=False), bool)


def trimmed(cells: pa.Array) -> pa.Array:
    return pc.utf8_trim(pc.utf8_trim_whitespace(cells), " \0\u200b")


class Missing(NamedTuple):
    """Says how a table spells a missing value."""

    further: Sequence[str] = ()
    usual: bool = True


def blanked(cells: pa.Array, missing: Missing, numeric: bool = False) -> pa.Array:
    """Empties the cells that spell a missing value."""
    usual = (_MISSING + _MISSING_AMONG_NUMBERS * numeric) * missing.usual
    spellings = pa.array([each.strip().lower() for each in (*usual, *missing.further)], cells.type)
    return pc.if_else(pc.is_in(pc.utf8_lower(cells), spellings), "", cells)


def present(cells: pa.Array) -> np.ndarray:
    return flags(pc.not_equal(cells, ""))


def coded(cells: pa.Array, keep_case: bool = False) -> tuple[list[str], np.ndarray]:
    """Returns the distinct categories in order of appearance, and each cell's index among them.

    Spacing, the form of accents, and `1.0` for `1` make no difference, and never does `TRUE`.
    """
    encoded = cells.dictionary_encode()
    numbers: dict[str, int] = {}
    indices = []
    for spelling in _normalised(encoded.dictionary):
        name = re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", " ".join(spelling.split()))
        if not keep_case or name.casefold() in ("true", "false"):
            name = name.casefold()
        indices.append(numbers.setdefault(name, len(numbers)))
    return list(numbers), np.array(indices, np.int32)[encoded.indices.to_numpy()]


def words(cells: pa.Array) -> list[list[str]]:
    """Returns each cell's distinct words, in lower case."""
    return [list(dict.fromkeys(_WORD.findall(text.casefold()))) for text in _normalised(cells)]


def _normalised(cells: pa.Array) -> list[str]:
    return [unicodedata.normalize("NFC", text) for text in cells.to_pylist()]
