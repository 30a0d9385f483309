"""Tells the user how a table was read."""

from collections.abc import Mapping

import numpy as np

from twinstep import Facts, terminal
from twinstep.errors import listing
from twinstep_zoo.table.features import Column
from twinstep_zoo.table.kinds import LEFT_OUT, Kind
from twinstep_zoo.table.numbers import Numbers
from twinstep_zoo.table.values import blanked, coded, present

_MOST_LINES = 40
_LONGEST_NAME = 32


def describe_columns(numbers: Numbers, kinds: Mapping[str, Kind], facts: Facts) -> None:
    """Prints a line for each column or, for a wide table, one for each kind."""
    columns = {column["name"]: column for column in facts["columns"]}
    if len(kinds) > _MOST_LINES:
        for kind in dict.fromkeys(kinds.values()):
            names = [name for name, each in kinds.items() if each == kind]
            shown = listing(names, len(names) if kind.name == LEFT_OUT else _MOST_LINES)
            reason = f" ({kind.reason})" if kind.reason else ""
            _say(f"  {len(names):,} × {kind.name}{reason}: {shown}")
    else:
        width = min(_LONGEST_NAME, max(map(len, kinds)))
        for name, kind in kinds.items():
            detail = _detail(numbers, columns[name]) if name in columns else kind.reason
            _say(f"  {name:{width}}  {kind.name:8}  {detail}")
    _say("To read a column otherwise, list it in dataset.numbers, categories, texts or ignore.")


def describe_target(facts: Facts, labels: np.ndarray, inferred: bool) -> None:
    """Prints what is predicted. `labels` are those of the training rows."""
    if facts["task"] == "regression":
        other = "classes"
        detail = f"regression, mean {facts['target_mean']:.5g}, std {facts['target_std']:.5g}"
    else:
        other = "regression"
        counts = np.bincount(labels, minlength=facts["num_classes"])
        sizes = dict(zip(facts["class_names"], counts, strict=True))
        shown = listing(f"{name[:_LONGEST_NAME]} ({size:,})" for name, size in sizes.items())
        detail = f"{len(sizes):,} classes, with their training rows: {shown}"
        if absent := [name for name, size in sizes.items() if not size]:
            terminal.warn(f"No training row has the class {listing(absent)}.")
    numeric = other == "classes" or all(n.lstrip("-").isdigit() for n in facts["class_names"])
    way_out = f" If that is wrong, add dataset.task={other}." * (inferred and numeric)
    _say(f"Target {facts['target']}: {detail}.{way_out}")


def _detail(numbers: Numbers, column: Column) -> str:
    is_number = column["kind"] == "number"
    cells = blanked(numbers.sheet.columns[column["name"]], numbers.missing, is_number)
    if is_number:
        detail = f"mean {column['mean']:.5g}, std {column['std']:.5g}"
    elif column["kind"] == "text":
        detail = f"{len(column['values']):,} words"
    else:
        detail = listing((value[:20] for value in column["values"] if value), 4)
        if unseen := len(set(coded(cells)[0]) - {"", *column["values"]}):
            detail += f"; {unseen:,} rare or held-out value(s) count as unseen"
    absent = (~present(cells)).sum()
    return f"{detail}; {absent:,} missing" if absent else detail


def _say(line: str) -> None:
    # Cells and names come from the user's file, and may hold a terminal's control codes.
    terminal.say("".join(each if each.isprintable() else " " for each in line))
