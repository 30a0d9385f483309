"""Finds the settings that tell runs apart, and groups like runs for a mean and a spread."""

import functools
import json
import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from twinstep.config.schema import Config
from twinstep.config.serialization import add_defaults, flatten
from twinstep.results.main_metrics import headline
from twinstep.results.recorded import Recorded
from twinstep.results.records import DAMAGED, Record

_BOOKKEEPING = (
    "run.*", "tracker.*", "declared.*", "needs.*.run", "checkpoint.dir", "main_metrics"
)  # fmt: skip
_INCIDENTAL = (
    "backend.*", "log.*", "checkpoint.*", "dataset.workers", "eval.batch_size", "eval.every",
    "eval.quick_every", "callbacks", "callbacks.*",
)  # fmt: skip
"""Holds the keys that, as a rule, decide neither the training nor what its metrics mean."""
_OTHER_NAMES = {"seed": ("random_state", "rng")}
_OF_AN_UPDATE = re.compile(r"(optimizer\.updates\.[^.]+)\.(.+)")


def differing(records: Sequence[Record]) -> list[str]:
    """Returns the keys whose values differ between runs. Where a run is kept does not count."""
    readable = [record for record in records if record.status != DAMAGED]
    keys = dict.fromkeys(key for record in readable for key in record.settings)

    def differs(key: str) -> bool:
        first = setting(readable[0], key)
        return any(setting(record, key) != first for record in readable)

    return [key for key in keys if not _matches(key, _BOOKKEEPING) and differs(key)]


def setting(record: Record, key: str) -> Any:
    """Returns a run's setting. A key that is newer than the run was, in effect, at its default."""
    if key in record.settings:
        return record.settings[key]
    if (match := _OF_AN_UPDATE.fullmatch(key)) and f"{match[1]}.name" in record.settings:
        key = f"optimizer.{match[2]}"  # A further update's optimizer has the same defaults.
    return _defaults().get(key)


@functools.cache
def _defaults() -> dict[str, Any]:
    add_defaults(Config, values := dict[str, Any]())
    return flatten(values)


def _matches(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def metric_names(records: Iterable[Record]) -> list[str]:
    return list(dict.fromkeys(name for record in records for name in record.metrics))


def result_names(records: Iterable[Record]) -> list[str]:
    """Lists the metrics, with the runs' `best/METRIC` and `recorded/METRIC`."""
    return list(dict.fromkeys(name for record in records for name in record.results))


def main_metrics(records: Sequence[Record]) -> list[str]:
    """Returns the metrics that lead a comparison, of those that some run has logged.

    They are the declared ones, or else a few that `headline` chooses.
    """
    logged = metric_names(records)
    declared = dict.fromkeys(name for record in records for name in record.declared_metrics)
    goal = next((record.best.metric for record in records if record.best), None)
    return [name for name in declared if name in logged] or headline(logged, goal)


def recorded_metrics(records: Sequence[Record]) -> list[str]:
    """Returns the few results of `eval --split` that go beside the main metrics."""
    main = main_metrics(records)
    names = (name for record in records for each in record.recorded for name in each.leading(main))
    return list(dict.fromkeys(names))


@dataclass(frozen=True)
class Spread:
    """Summarises one metric over a group of runs."""

    mean: float
    """Holds the mean."""
    std: float | None
    """Holds the sample standard deviation, or None for a single value."""
    n: int
    """Counts the values."""


@dataclass(frozen=True)
class Group:
    """Holds runs of one experiment that are alike but for the keys in `over`, however they went."""

    over: tuple[str, ...]
    records: list[Record]
    """Holds one run for each value of `over`."""
    repeats: list[Record]
    """Holds further runs of the same settings, as `run.fresh` makes them. They do not count."""

    @property
    def experiment(self) -> str:
        return self.records[0].experiment

    @property
    def finished(self) -> list[Record]:
        """Returns the runs whose values count."""
        return [record for record in self.records if record.status == "finished"]

    @property
    def failed(self) -> list[Record]:
        return [record for record in self.records if record.status == "failed"]

    @property
    def diverged(self) -> list[Record]:
        """Returns the runs that finished or failed with values that are not finite."""
        return [record for record in (*self.finished, *self.failed) if record.diverged]

    @property
    def unfinished(self) -> list[Record]:
        """Returns the runs that are queued, running, stopped or dead."""
        return [record for record in self.records if record.status not in ("finished", "failed")]

    def label(self, record: Record) -> str:
        """Names one of the runs by what sets it apart from the others, as in `seed=1`."""
        keys = differing(self.records) if self.over != ("seed",) else []
        keys = [key for key in keys if _is_below(key, self.over)] or list(self.over)
        values = (json.dumps(setting(record, key), default=str).strip('"') for key in keys)
        return " ".join(f"{key}={value}" for key, value in zip(keys, values, strict=True))

    def values(self, metric: str) -> list[float | None]:
        """Returns the values of the finished runs that have `metric`, with None if not finite."""
        return [record.results[metric] for record in self.finished if metric in record.results]

    @functools.cached_property
    def recorded_at(self) -> dict[str, str]:
        """Says for each recorded metric of which steps its values are, as in `best step`."""
        pairs: dict[str, list[tuple[Record, Recorded]]] = {}
        for record in self.finished:
            for each in record.recorded:
                for name in each.metrics:
                    pairs.setdefault(name, []).append((record, each))
        return {name: _choice_of_steps(found) for name, found in pairs.items()}

    def why_no_mean(self, metric: str) -> str:
        """Gives the words that stand in the place of a missing `spread`."""
        if None in self.values(metric):
            return "not finite"
        return "diverged" if any(each.diverged for each in self.failed) else ""

    def spread(self, metric: str) -> Spread | None:
        """Summarises the finished runs' values. It is None if there is none, or one is not finite.

        It is also None if a run failed by diverging, since leaving that out would flatter the mean.
        """
        values = self.values(metric)
        finite = [value for value in values if value is not None]
        if not finite or len(finite) < len(values) or any(each.diverged for each in self.failed):
            return None
        deviation = statistics.stdev(finite) if len(finite) > 1 else None
        return Spread(statistics.fmean(finite), deviation, len(finite))


def _choice_of_steps(pairs: Sequence[tuple[Record, Recorded]]) -> str:
    if all(each.at_best for _, each in pairs):
        return "best step"
    if all(each.step == record.step for record, each in pairs):
        return "last step"
    steps = {each.step for _, each in pairs}
    return str(*steps) if len(steps) == 1 else "mixed steps"


def grouped(records: Sequence[Record], over: Sequence[str] = ("seed",)) -> list[Group]:
    """Groups runs that are alike but for the keys or sections in `over`.

    Like runs have the same experiment, backend, training settings and evaluation. Debug runs and
    damaged ones are in no group.
    """
    ordinary = [r for r in records if r.status != DAMAGED and not r.settings.get("debug")]
    groups = []
    for runs in _split(ordinary, ["run.experiment"]):
        keys = differing(runs)
        varied = [key for key in keys if _is_below(key, over)]
        others = [key for key in keys if not any(_follows(runs, key, each) for each in varied)]
        # Intervals and callbacks are training settings of a run that they steer.
        training = {"backend.name", "backend.precision"}.union(*(r.training_keys for r in runs))
        defining = [k for k in others if _is_below(k, training) or not _matches(k, _INCIDENTAL)]
        for like in _split(runs, defining):
            # Runs that nothing else tells apart are a sweep over an incidental key.
            swept = {key for same in _split(like, varied) for key in differing(same)}
            groups += [_group(part, over, varied) for part in _split(like, sorted(swept))]
    return groups


def _is_below(key: str, sections: Iterable[str]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def _follows(records: Sequence[Record], key: str, other: str) -> bool:
    """Says whether a key has another's name and always its value, as `dataset.seed: ${seed}`."""
    name = other.rpartition(".")[2]
    named = key.endswith((name, *_OTHER_NAMES.get(name, ())))
    return named and _always_equal(records, key, other)


def _always_equal(records: Sequence[Record], key: str, other: str) -> bool:
    return all(setting(record, key) == setting(record, other) for record in records)


def copies(records: Sequence[Record], over: Sequence[str]) -> dict[str, str]:
    """Finds the keys that always equal one of `over`, but whose names may mean something else."""
    found: dict[str, str] = {}
    for runs in _split([each for each in records if each.status != DAMAGED], ["run.experiment"]):
        keys = differing(runs)
        for other in (key for key in keys if _is_below(key, over)):
            apart = (k for k in keys if not _is_below(k, over) and not _follows(runs, k, other))
            found |= {key: other for key in apart if _always_equal(runs, key, other)}
    return found


def _split(records: Sequence[Record], keys: Sequence[str]) -> list[list[Record]]:
    parts: dict[tuple[Any, ...], list[Record]] = {}
    for record in records:
        values = (setting(record, key) for key in keys)
        identity = tuple(repr(each) if isinstance(each, list | dict) else each for each in values)
        parts.setdefault(identity, []).append(record)
    return list(parts.values())


def _group(records: Sequence[Record], over: Sequence[str], varied: Sequence[str]) -> Group:
    """Of the runs that have the same settings, counts the newest, and a finished one first."""
    counted, repeats = [], []
    for same in _split(records, varied):
        *earlier, newest = sorted(same, key=lambda r: (r.status == "finished", r.started or ""))
        counted.append(newest)
        repeats += earlier
    return Group(tuple(over), counted, repeats)


def group_settings(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """Returns for each group the settings that tell it from the others."""

    def common(group: Group, key: str) -> list[Any]:
        first, *others = (setting(record, key) for record in group.records)
        return [] if _is_below(key, group.over) or any(v != first for v in others) else [first]

    shown: list[dict[str, Any]] = [{} for _ in groups]
    for key in differing([record for group in groups for record in group.records]):
        values = [common(group, key) for group in groups]
        known = [each for each in values if each]
        if any(each != known[0] for each in known):
            for settings, value in zip(shown, values, strict=True):
                settings[key] = value[0] if value else None
    return shown
