"""Reads a run's logged values, metric by metric."""

import math
from array import array
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from twinstep.runs.folder import RunFolder
from twinstep.runs.metrics_log import read_rows


class Series(NamedTuple):
    """Holds the logged values of one metric, with their steps."""

    steps: np.ndarray
    """Holds the steps at which the metric was logged."""
    values: np.ndarray
    """Holds the value at each of those steps, with NaN for one that was not finite."""

    def thinned(self, most: int) -> "Series":
        """Returns at most `most` points: the ends, and the lowest and highest of each interval.

        So a spike stays in the picture, and so does a value that was not finite.
        """
        if (count := len(self.steps)) <= most:
            return self
        edges = np.linspace(0, count, max(0, most - 2) // 2 + 1).astype(int)
        kept = {0, count - 1}
        for start, end in zip(edges[:-1], edges[1:], strict=True):  # noqa: RUF007
            kept |= {
                start + self.values[start:end].argmin(),
                start + self.values[start:end].argmax(),
            }
        return Series(self.steps[sorted(kept)], self.values[sorted(kept)])


def read_curves(run: RunFolder) -> dict[str, Series]:
    # These are flat arrays, since a million rows of Python's floats would take a gigabyte.
    pairs: dict[str, array[float]] = defaultdict(lambda: array("d"))
    for row in read_rows(run.metrics_file):
        step = row.pop("step")
        for name, value in row.items():
            if value is None or isinstance(value, int | float):
                pairs[name].extend((step, math.nan if value is None else value))
    columns = {name: np.frombuffer(each).reshape(-1, 2).T for name, each in pairs.items()}
    return {name: Series(s.astype(np.int64), v.copy()) for name, (s, v) in columns.items()}
