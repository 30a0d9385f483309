"""Finds the settings that tell runs apart, and summarises their metrics."""

import json
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from twinstep.results.records import DAMAGED, Record

_MOST_RESULTS = 5
_BOOKKEEPING = ("run.*", "tracker.*", "declared.*", "needs.*.run", "checkpoint.dir")


def differing(records: Sequence[Record]) -> list[str]:
    """Returns the keys whose values differ between runs. Where a run is kept does not count."""
    configs = [record.settings for record in records if record.status != DAMAGED]
    keys = dict.fromkeys(key for config in configs for key in config)
    return [
        key
        for key in keys
        if not any(fnmatchcase(key, pattern) for pattern in _BOOKKEEPING)
        and any(config.get(key) != configs[0].get(key) for config in configs)
    ]


def metric_names(records: Iterable[Record]) -> list[str]:
    return list(dict.fromkeys(name for record in records for name in record.metrics))


def headline(names: Sequence[str], first: str | None = None) -> list[str]:
    """Chooses the few metrics that a table has room for."""
    evaluated = [name for name in names if name.startswith("eval/") and name != "eval/examples"]
    # A breakdown, such as accuracy_01, comes after every overall metric, such as accuracy.
    evaluated.sort(key=lambda name: name.rpartition("_")[0] in names)
    leading = [name for name in (first, "train/loss", "eval/loss") if name and name in names]
    return list(dict.fromkeys([*leading, *evaluated]))[:_MOST_RESULTS]


@dataclass(frozen=True)
class Spread:
    mean: float
    std: float | None
    """Holds the sample standard deviation, or None for a single value."""
    n: int


@dataclass(frozen=True)
class Group:
    """Holds finished runs that differ only in their seed."""

    records: list[Record]

    @property
    def seeds(self) -> list[Any]:
        return [record.settings.get("seed") for record in self.records]

    def spread(self, metric: str) -> Spread | None:
        """Returns a metric's mean and deviation, or None unless every seed has a value.

        Leaving out a seed that diverged would flatter the mean.
        """
        values = [v for record in self.records if (v := record.metrics.get(metric)) is not None]
        if len(values) < len(self.records):
            return None
        deviation = statistics.stdev(values) if len(values) > 1 else None
        return Spread(statistics.fmean(values), deviation, len(values))


def over_seeds(records: Sequence[Record]) -> list[Group]:
    """Groups finished runs over seeds. Of a seed that was trained twice, the later run counts."""
    finished = [record for record in records if record.status == "finished"]
    keys = ["run.experiment", *(key for key in differing(finished) if key != "seed")]
    groups: dict[str, dict[Any, Record]] = {}
    for record in finished:
        identity = json.dumps([record.settings.get(key) for key in keys], default=str)
        groups.setdefault(identity, {})[record.settings.get("seed")] = record
    return [Group(list(by_seed.values())) for by_seed in groups.values()]
