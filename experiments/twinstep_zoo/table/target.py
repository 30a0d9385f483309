"""Turns the target column into class numbers or standardised values."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa

from twinstep import Facts, UsageError, terminal
from twinstep.errors import listing
from twinstep_zoo.table.numbers import Numbers, parsed
from twinstep_zoo.table.values import coded

MOST_CLASSES = 10_000
_MOST_NUMBERED_CLASSES = 20
_ROWS_OF_A_USUAL_CLASS = 10
_IF_CLASSES = "If the column holds classes, add dataset.task=classes."


def task_of(numbers: Numbers, name: str) -> str:
    """Infers `classes` or `regression`."""
    if not numbers.is_numeric(name):
        return "classes"
    values = np.unique(numbers.read(name, _IF_CLASSES))
    is_whole = (values == np.round(values)).all()
    return "classes" if is_whole and len(values) <= _MOST_NUMBERED_CLASSES else "regression"


def class_facts(numbers: Numbers, name: str, inferred: bool) -> dict[str, Any]:
    cells = numbers.sheet.columns[name]
    names, codes = coded(cells, keep_case=True)
    if len(names) < 2:
        raise UsageError(f"dataset.target={name} is always {names[0]!r}. Name another column.")
    suspect = inferred and len(names) > max(_MOST_NUMBERED_CLASSES, len(cells) / 2)
    if suspect or len(names) > MOST_CLASSES:
        raise UsageError(
            f"dataset.target={name} has {len(names):,} different values in {len(cells):,} rows, "
            f"such as {listing(repr(each[:20]) for each in names[:3])}. Name a column of numbers, "
            f"or of up to {MOST_CLASSES:,} classes. {_IF_CLASSES * suspect}".strip()
        )
    spellings = Counter(each.casefold() for each in names)
    if alike := [each for each in names if spellings[each.casefold()] > 1]:
        terminal.warn(f"These classes differ only in case, and are kept apart: {listing(alike)}.")
    single = np.flatnonzero(np.bincount(codes)[codes] == 1).tolist()
    if single and len(codes) >= _ROWS_OF_A_USUAL_CLASS * len(names):
        places = (f"{names[codes[row]][:40]!r} ({numbers.sheet.where(row)})" for row in single)
        terminal.warn(f"These classes have one row, so may be mistakes: {listing(places, 3)}.")
    values = np.nan_to_num(parsed(pa.array(names, cells.type), "."), nan=np.inf)
    ordered = [
        each for _, _, each in sorted(zip(values, map(str.casefold, names), names, strict=True))
    ]
    return {"class_names": ordered, "num_classes": len(names), "num_outputs": len(names)}


def regression_facts(numbers: Numbers, name: str, train: np.ndarray) -> dict[str, Any]:
    values = numbers.read(name, _IF_CLASSES)[train]
    if not np.ptp(values):
        raise UsageError(
            f"dataset.target={name} is {values[0]:g} in every training row. Name another column."
        )
    return {
        "target_mean": float(values.mean()),
        "target_std": float(values.std()),
        "num_outputs": 1,
    }


def labels_of(numbers: Numbers, name: str, facts: Facts) -> np.ndarray:
    """Returns a column that has no missing values as the labels that `facts` describe."""
    if facts["task"] == "regression":
        values = (numbers.read(name) - facts["target_mean"]) / facts["target_std"]
        return np.asarray(values, np.float32)
    names, codes = coded(numbers.sheet.columns[name], keep_case=True)
    known = {each: number for number, each in enumerate(facts["class_names"])}
    if unknown := [each for each in names if each not in known]:
        raise UsageError(f"The model was trained without these classes: {listing(unknown)}.")
    return np.asarray(np.array([known[each] for each in names], np.int32)[codes])
