"""Filters and sorts runs by any setting, any metric, or a column such as `status`."""

import contextlib
import json
import operator
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from twinstep.config.validation import as_number
from twinstep.errors import UsageError, suggest
from twinstep.results.records import DAMAGED, Record

T = TypeVar("T")

RUN_COLUMNS = ("experiment", "status", "step", "steps", "started", "code_changed", "folder")
_ALIASES = {"backend": "backend.name", "model": "model._target_", "dataset": "dataset._target_"}
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_CONDITION = re.compile(r"\s*([^\s<>=!]+)\s*(<=|>=|!=|==|=|<|>)\s*(.*?)\s*", re.DOTALL)


def value_of(record: Record, key: str) -> Any:
    if key in RUN_COLUMNS:
        return str(record.run.path) if key == "folder" else getattr(record, key)
    return record.metrics.get(key, record.settings.get(key))


def text_of(value: Any) -> str:
    """Writes a value as it would appear in an override."""
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)


def known_key(key: str, records: Sequence[Record], flag: str) -> str:
    key = _ALIASES.get(key, key)
    if key in RUN_COLUMNS or any(key in each.metrics or key in each.settings for each in records):
        return key
    names = dict.fromkeys(name for each in records for name in (*each.metrics, *each.settings))
    raise UsageError(f"{flag}: no run has {key}. {suggest(key, [*RUN_COLUMNS, *names])}")


def where(records: Sequence[Record], conditions: Sequence[str]) -> list[Record]:
    """Returns the runs that meet every condition.

    A damaged run stays unless its status is asked about, since it might have matched.
    """
    chosen = list(records)
    for condition in conditions:
        if not (match := _CONDITION.fullmatch(condition)):
            raise UsageError(
                f"--where {condition} should look like KEY=VALUE, with = != < <= > or >=. "
                "Put it in quotes, or the shell takes < and > for itself."
            )
        key, holds = known_key(match[1], records, "--where"), _test(match[2], match[3], condition)
        chosen = [
            each
            for each in chosen
            if (each.status == DAMAGED and key != "status") or holds(value_of(each, key))
        ]
    return chosen


def _test(sign: str, wanted: str, condition: str) -> Callable[[Any], bool]:
    if sign not in _COMPARISONS:
        options = [wanted, *wanted.split(",")]
        return lambda value: any(_equal(value, each) for each in options) != (sign == "!=")
    if (limit := as_number(wanted)) is not None:
        return lambda value: (n := as_number(value)) is not None and _COMPARISONS[sign](n, limit)
    if re.match(r"\d{4}-\d\d", wanted):
        return lambda value: isinstance(value, str) and _COMPARISONS[sign](value, wanted)
    raise UsageError(f"--where {condition} should compare with a number or a date.")


def _equal(value: Any, wanted: str) -> bool:
    if (number := as_number(value)) is not None and number == as_number(wanted):
        return True
    with contextlib.suppress(ValueError):
        if isinstance(value, list) and json.loads(wanted) == value:
            return True
    return text_of(value) == wanted or fnmatchcase(text_of(value), wanted.replace("[", "[[]"))


def in_order(items: Sequence[T], value: Callable[[T], Any], descending: bool) -> list[T]:
    """Sorts items by value, with numbers below text. Those without one come last either way."""

    def rank(item: T) -> tuple[bool, float, str]:
        number = as_number(value(item))
        return number is None, number or 0, text_of(value(item))

    valued = sorted((i for i in items if value(i) is not None), key=rank, reverse=descending)
    return [*valued, *(item for item in items if value(item) is None)]
