"""Filters and sorts runs by any setting, any metric, or a column such as `status`."""

import contextlib
import json
import operator
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from twinstep import terminal
from twinstep.config.validation import as_number
from twinstep.errors import UsageError, suggest
from twinstep.results.comparison import result_names
from twinstep.results.recorded import RECORDED
from twinstep.results.records import DAMAGED, Record

T = TypeVar("T")

RUN_COLUMNS = (
    "experiment", "status", "step", "steps", "started", "code_changed", "folder", "stopped_early",
    "diverged",
)  # fmt: skip
_ALIASES = {"backend": "backend.name", "model": "model._target_", "dataset": "dataset._target_"}
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_CONDITION = re.compile(r"\s*([^\s<>=!]+)\s*(<=|>=|!=|==|=|<|>)\s*(.*?)\s*", re.DOTALL)


class NotLogged(UsageError):
    """Says that no run has a metric, which one that is under way may yet log."""

    def __init__(self, flag: str, name: str, records: Sequence[Record]) -> None:
        names = result_names(records)
        # The nearest name to test/accuracy is eval/accuracy, which is the wrong advice.
        recorded = any(fnmatchcase(each, RECORDED + name) for each in names)
        hint = f"Did you mean {RECORDED}{name}?" if recorded else suggest(name, names)
        super().__init__(f"{flag}: no run has {name}. {hint}")
        self.note = terminal.printable(f"No run has logged {name} yet, so all are shown.")


def value_of(record: Record, key: str) -> Any:
    if key in RUN_COLUMNS:
        return str(record.run.path) if key == "folder" else getattr(record, key)
    return record.results.get(key, record.settings.get(key))


def text_of(value: Any) -> str:
    """Writes a value as it would appear in an override."""
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)


def known_key(key: str, records: Sequence[Record], flag: str) -> str:
    key = _ALIASES.get(key, key)
    if key in RUN_COLUMNS or any(key in each.results or key in each.settings for each in records):
        return key
    if "/" in key:
        raise NotLogged(flag, key, records)
    names = dict.fromkeys(name for each in records for name in (*each.results, *each.settings))
    raise UsageError(f"{flag}: no run has {key}. {suggest(key, [*RUN_COLUMNS, *names])}")


def sort_key(word: str, records: Sequence[Record]) -> tuple[str, bool]:
    """Reads `KEY` or `KEY:desc` as the key, and whether the highest comes first."""
    key = word.removesuffix(":desc").removesuffix(":asc")
    return known_key(key, records, "--sort"), word.endswith(":desc")


def over_keys(keys: Sequence[str], records: Sequence[Record], flag: str) -> list[str]:
    """Checks that each key is a setting, or a section of them such as `optimizer`."""
    settings = dict.fromkeys(key for record in records for key in record.settings)
    parts = [key.split(".") for key in settings]
    known = dict.fromkeys(".".join(each[: n + 1]) for each in parts for n in range(len(each)))
    for key in keys:
        if key in ("experiment", "run", "run.experiment"):
            raise UsageError(f"{flag} {key}: runs of different experiments are never averaged.")
        if key in RUN_COLUMNS or any(key in record.results for record in records):
            raise UsageError(f"{flag} {key} is a result. Name a setting, such as seed.")
        if key not in known:
            # A key is often given without its section, as `lr` for `optimizer.lr`.
            whole = min((each for each in known if each.endswith(f".{key}")), key=len, default=key)
            raise UsageError(f"{flag}: no run has {key}. {suggest(whole, known)}")
    return list(dict.fromkeys(keys))


def matching_metrics(patterns: Sequence[str], records: Sequence[Record]) -> list[str]:
    names, chosen = result_names(records), []
    for pattern in patterns:
        if not (found := [name for name in names if fnmatchcase(name, pattern)]):
            raise NotLogged("--metric", pattern, records)
        chosen += found
    return list(dict.fromkeys(chosen))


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


def hidden_by_outcome(records: Sequence[Record], conditions: Sequence[str]) -> list[Record]:
    """Returns the runs whose settings meet the conditions, and whose results or status do not."""
    keys = [match[1] if (match := _CONDITION.fullmatch(each)) else "" for each in conditions]
    outcomes = {*RUN_COLUMNS, *result_names(records)} - {"experiment", "started", "folder"}
    of_settings = [each for each, key in zip(conditions, keys, strict=True) if key not in outcomes]
    kept = {record.run for record in where(records, conditions)}
    return [record for record in where(records, of_settings) if record.run not in kept]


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
