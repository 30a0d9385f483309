"""The smoothing of curves, by its definition."""

import numpy as np


def smoothed(values, keep, index):
    """The mean of the finite values up to `index`, where a value `n` back weighs `keep**n`."""
    earlier = np.asarray(values[: index + 1], float)[::-1]
    earlier = earlier[np.isfinite(earlier)]
    return np.average(earlier, weights=keep ** np.arange(len(earlier)))
