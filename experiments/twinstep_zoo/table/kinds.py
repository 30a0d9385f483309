"""Decides whether each column holds numbers, categories or text, or is to be left out."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from twinstep import UsageError
from twinstep.datasets import split_named
from twinstep_zoo.table.numbers import Numbers, parsed, sampled
from twinstep_zoo.table.settings import COLUMN_LISTS, Settings
from twinstep_zoo.table.sheet import Sheet
from twinstep_zoo.table.values import UNSPACED, blanked, flags, present

LEFT_OUT = "left out"
_FEW = 20
_ID = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid)$|^(index|idx|row|unnamed\W?.\d+|__index.*)$)|[a-z]I[dD]$"
)
_DATE = (
    r"(?i)^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?|"
    r"\d\d?[- ][a-z]{3,9}[- ]\d{2,4}|[a-z]{3,9} \d\d?, \d{4})([T ,]+\d\d?:.*)?$"
)


class Kind(NamedTuple):
    name: str
    """Is `number`, `category`, `text` or `LEFT_OUT`."""
    reason: str = ""
    """Says why a column is left out."""


def named_columns(sheet: Sheet, settings: Settings, target: str) -> dict[str, str]:
    """Maps each column that a setting names to that setting's key."""
    single = {"target": target, "group": settings.group, "split_column": settings.split_column}
    pairs = [(key, name) for key, name in single.items() if name]
    pairs += [(key, name) for key in COLUMN_LISTS for name in getattr(settings, key)]
    keys: dict[str, str] = {}
    for key, name in pairs:
        if key == "ignore" and name in sheet.unreadable:
            continue
        if (other := keys.setdefault(sheet.require(name, key), key)) != key:
            raise UsageError(f"dataset.{other} and dataset.{key} both name {name!r}. Keep one.")
    return keys


def kinds_of(numbers: Numbers, named: Mapping[str, str]) -> dict[str, Kind]:
    """Returns the kind of every column but the target, in the file's order."""
    given = {"numbers": "number", "categories": "category", "texts": "text"}
    columns = numbers.sheet.columns
    alone = len(columns.keys() - {name for name, key in named.items() if key not in given}) == 1
    kinds = {}
    for name in columns:
        if (key := named.get(name)) is None:
            kinds[name] = _inferred(numbers, name, alone)
        elif key != "target":
            kinds[name] = Kind(given[key]) if key in given else Kind(LEFT_OUT, f"dataset.{key}")
    return kinds | dict.fromkeys(
        numbers.sheet.unreadable, Kind(LEFT_OUT, "lists, records or bytes")
    )


def _inferred(numbers: Numbers, name: str, alone: bool) -> Kind:
    cells = blanked(numbers.sheet.columns[name], numbers.missing)
    cells = cells.filter(present(cells))
    if not len(cells):
        return Kind(LEFT_OUT, "empty")
    distinct, sample = pc.count_distinct(cells).as_py(), sampled(cells)
    varied = 2 * distinct > len(cells)
    identifier = Kind(LEFT_OUT, f"looks like an id, with {distinct:,} values")
    if _ID.search(name):
        return identifier if varied or distinct > _FEW else Kind("category")
    if _share(sample, _DATE) > 0.5:
        return Kind(LEFT_OUT, "dates")
    if distinct <= _FEW and all(map(_is_split, pc.unique(cells).to_pylist())):
        return Kind(LEFT_OUT, "names splits: see dataset.split_column")
    if numbers.is_numeric(name):
        return identifier if distinct == len(cells) and _counts_rows(cells) else Kind("number")
    length = 1 + pc.mean(pc.count_substring_regex(sample, rf"\s+|[{UNSPACED}]")).as_py()
    if length >= 8 or (length >= 3 and varied) or (alone and (length > 1 or varied)):
        return Kind("text")
    return identifier if varied and distinct > _FEW else Kind("category")


def _share(cells: pa.Array, pattern: str) -> float:
    return float(flags(pc.match_substring_regex(cells, pattern)).mean())


def _counts_rows(cells: pa.Array) -> bool:
    """Says whether distinct numbers are whole, and either rise or nearly fill their range."""
    values = parsed(cells, ".")
    if len(values) <= _FEW or not (values == np.round(values)).all():
        return False
    return bool((np.diff(values) > 0).all() or np.ptp(values) < 2 * len(values))


def _is_split(value: str) -> bool:
    return value.isalpha() and split_named(value) is not None
