"""Fits the runs' curves into a report, and smooths those that have to be thinned."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from twinstep.results.curves import Series, read_curves
from twinstep.results.records import Record

SMOOTHING = (0.6, 0.8, 0.9, 0.95, 0.99, 0.999)
"""Lists the slider's positions. Each is the share of its weight that a value keeps at the next."""
_MOST_POINTS, _MOST_POINTS_A_CURVE, _FEWEST_POINTS_A_CURVE = 200_000, 8000, 16
_LEADING_CLAIM = 10
"""Says how many times the room of another curve the loss and each main metric get."""
_THINNED_COST = 4
"""Says how many points of a whole curve take the room of one that has its smoothed values."""


def gather_curves(records: Sequence[Record]) -> Iterator[dict[str, dict[str, Any]]]:
    """Yields each run's curves. A short curve leaves the room that it does not need to the rest."""
    for record in records:
        curves, room, listed = read_curves(record.run), _MOST_POINTS // len(records), {}
        leading = {"train/loss", *record.main_metrics}
        claims = {name: _LEADING_CLAIM if name in leading else 1 for name in curves}
        for name in sorted(curves, key=lambda name: len(curves[name].steps) / claims[name]):
            share = room * claims[name] // sum(claims.values())
            most = min(max(share, _FEWEST_POINTS_A_CURVE), _MOST_POINTS_A_CURVE)
            listed[name] = _listed(curves[name], most)
            room -= min(most, len(curves[name].steps))
            del claims[name]
        yield {name: listed[name] for name in curves}


def _listed(series: Series, most: int) -> dict[str, Any]:
    """The page smooths a whole curve itself. It cannot do so from a thinned one's extremes."""
    if len(series.steps) <= most:
        return {"x": series.steps.tolist(), "y": _rounded(series.values)}
    numbered = Series(np.arange(len(series.steps)), series.values)
    kept, values = numbered.thinned(most // _THINNED_COST)
    return {
        "x": series.steps[kept].tolist(),
        "y": _rounded(values),
        "logged": len(series.steps),
        "smoothed": [_rounded(moving_average(series.values, keep, kept)) for keep in SMOOTHING],
    }


def moving_average(values: np.ndarray, keep: float, at: np.ndarray) -> np.ndarray:
    """Returns the exponential moving average of all `values`, at the ascending indices `at`.

    It is divided by the sum of its weights, so it starts at the first value. Values that are not
    finite are passed over, and have no average.
    """
    finite = np.isfinite(values)
    ends = np.cumsum(finite)[at[finite[at]]]
    numbers, averages = values[finite], []
    decay = keep ** np.arange(np.diff(ends, prepend=0).max(initial=0))
    total, start = 0.0, 0
    for end in ends.tolist():
        total = total * keep ** (end - start) + numbers[start:end][::-1] @ decay[: end - start]
        averages.append(total * (1 - keep) / (1 - keep**end))
        start = end
    result = np.full(len(at), np.nan)
    result[finite[at]] = averages
    return result


def _rounded(values: np.ndarray) -> list[float | None]:
    """Keeps six digits, and all of a count's. None stands for a value that is not finite."""

    def short(value: float) -> float:
        return int(value) if value.is_integer() and abs(value) < 1e15 else float(f"{value:.6g}")

    return [short(each) if math.isfinite(each) else None for each in values.tolist()]
