"""Turns runs, and groups of them, into the rows that `runs` sorts and writes as JSON or CSV."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, TypeVar

from twinstep.results import query
from twinstep.results.comparison import Group, differing, group_settings, setting
from twinstep.results.records import DEAD, Record
from twinstep.results.spreadsheets import spreadsheet_text

T = TypeVar("T")
Row = dict[str, Any]
"""Holds a row's own columns, such as `status`, and the dictionaries `settings` and `metrics`."""
Orders = Sequence[tuple[str, bool]]
"""Holds the keys to sort by, each with whether the highest comes first."""


def sorted_runs(records: Sequence[Record], orders: Orders) -> list[Record]:
    def value(record: Record, key: str) -> Any:
        # What a run had logged before it went wrong must not come first in a ranking.
        wrong = record.status in ("failed", DEAD) or record.diverged
        return None if wrong and key in record.results else query.value_of(record, key)

    return _sorted(records, orders, value)


def sorted_groups(groups: Sequence[Group], orders: Orders) -> list[Group]:
    def value(group: Group, key: str) -> Any:
        if any(key in record.results for record in group.records):
            return (spread := group.spread(key)) and spread.mean
        return query.value_of(group.records[0], key)

    return _sorted(groups, orders, value)


def _sorted(items: Sequence[T], orders: Orders, value: Callable[[T, str], Any]) -> list[T]:
    for key, descending in reversed(orders):
        items = query.in_order(items, lambda each: value(each, key), descending)  # noqa: B023
    return list(items)


def run_rows(records: Sequence[Record], metrics: Sequence[str]) -> list[Row]:
    keys = differing(records)
    return [
        {
            **{fact: query.value_of(record, fact) for fact in query.RUN_COLUMNS},
            "problem": record.problem,
            "best_step": record.best and record.best.step,
            "recorded_steps": {each.split: each.step for each in record.recorded} or None,
            "settings": {key: setting(record, key) for key in keys},
            "metrics": {name: record.results.get(name) for name in metrics},
        }
        for record in records
    ]


def group_rows(groups: Sequence[Group], metrics: Sequence[str]) -> list[Row]:
    def folders(records: Sequence[Record]) -> list[str]:
        return [str(record.run.path) for record in records]

    return [
        {
            "experiment": group.experiment,
            "seeds": [record.settings.get("seed") for record in group.finished],
            "code_changed": any(record.code_changed for record in group.finished),
            "folders": folders(group.finished),
            "failed": folders(group.failed),
            "diverged": folders(group.diverged),
            "unfinished": folders(group.unfinished),
            "repeats": folders(group.repeats),
            "recorded_at": group.recorded_at or None,
            "settings": settings,
            "metrics": {name: (each := group.spread(name)) and asdict(each) for name in metrics},
        }
        for group, settings in zip(groups, group_settings(groups), strict=True)
    ]


def csv_lines(rows: Sequence[Row], spreads: bool) -> list[list[str]]:
    """Flattens rows under a header. With `spreads`, a metric has a mean, a std and an n."""

    def flat(row: Row) -> Row:
        cells = {name: each for name, each in row.items() if name not in ("settings", "metrics")}
        cells |= row["settings"]
        for name, value in row["metrics"].items():
            if spreads:
                cells |= {f"{name} {part}": value and value[part] for part in ("mean", "std", "n")}
            else:
                cells[name] = value
        return cells

    lines = [flat(row) for row in rows]
    table = [lines[0], *(line.values() for line in lines)] if lines else [query.RUN_COLUMNS]
    return [[_cell(value) for value in line] for line in table]


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return spreadsheet_text(value)
    return "" if value is None else query.text_of(value)
