"""Measures how far two backends' numbers are apart, relative to their size."""

import itertools
import math
from collections.abc import Iterable, Mapping

import numpy as np

from twinstep.contracts.probe import Arrays

_NEGLIGIBLE = 1e-2
"""Sets a floor under a tensor's norm, as a share of the usual norm. Less may be all rounding."""
_CANCELLED = 1e-3
"""Holds the share of a weight's gradient below which that of its bias counts as cancelled."""


def norm(array: np.ndarray) -> float:
    return float(np.linalg.norm(array.astype(np.float64).ravel()))


def relative(gap: float, size: float) -> float:
    """Returns `gap / size`, or infinity if either is not finite."""
    return math.inf if not math.isfinite(gap + size) else gap / size if size else 0.0


def of_numbers(first: Mapping[str, float], second: Mapping[str, float]) -> dict[str, float]:
    """Returns each metric's relative difference, which is infinite if one side lacks it."""
    pairs = {n: (first.get(n, math.nan), second.get(n, math.nan)) for n in {**first, **second}}
    return {n: relative(abs(a - b), max(abs(a), abs(b), 0.1)) for n, (a, b) in pairs.items()}


def without_shared_nans(
    differences: Mapping[str, float], first: Mapping[str, float], second: Mapping[str, float]
) -> dict[str, float]:
    """Drops the metrics that are NaN in both twins, or the same infinity."""
    shared = {
        name
        for name in first.keys() & second.keys()
        if not math.isfinite(first[name]) and str(first[name]) == str(second[name])
    }
    return {name: each for name, each in differences.items() if name not in shared}


def of_each(first: Arrays, second: Arrays) -> dict[str, float]:
    """Returns each tensor's difference relative to its own norm, however small that is.

    It is infinite if one side lacks the tensor or has another shape. Elements that are NaN on both
    sides, or the same infinity, are left out.
    """
    found = dict.fromkeys(first | second, math.inf)
    for name in first.keys() & second.keys():
        if first[name].shape == second[name].shape:
            one, other = (each[name].astype(np.float64) for each in (first, second))
            shared = np.isnan(one) & np.isnan(other) | np.isinf(one) & (one == other)
            one, other = one[~shared], other[~shared]
            found[name] = relative(norm(one - other), max(norm(one), norm(other)))
    return found


def of_gradients(first: Arrays, second: Arrays) -> dict[str, float]:
    """Returns each gradient's difference relative to its own norm, except for cancelled biases.

    A bias in front of a normalisation has no gradient but rounding. That of a long sum is biased,
    so it can repeat as a fault does. It is known by being tiny beside its own layer's weight's.
    """
    found = of_each(first, second)
    for name in [name for name in found if name.endswith(".bias")]:
        if (weight := first.get(name.removesuffix("bias") + "weight")) is not None:
            least = _CANCELLED * norm(weight)
            if norm(first[name]) < least and norm(second[name]) < least:
                found[name] = 0.0
    return found


def of_statistics(before: Arrays, first: Arrays, second: Arrays) -> dict[str, float]:
    """Compares what a step did to each running statistic, relative to that change."""
    found = {}
    for name, start in before.items():
        one, other = (each[name].astype(np.float64) - start for each in (first, second))
        # A change that is small beside its statistic is rounded with it.
        found[name] = relative(norm(one - other), max(norm(one), norm(other), 2e-3 * norm(start)))
    return found


def of_tensors(first: Arrays, second: Arrays, least: Mapping[str, float] = {}) -> dict[str, float]:
    """Returns each tensor's relative difference. `least` puts floors under the tensors' norms."""
    sizes = {name: max(norm(each), norm(second[name])) for name, each in first.items()}
    usual = math.hypot(*sizes.values()) / math.sqrt(len(sizes) or 1)
    return {
        name: relative(
            norm(each - second[name]), max(sizes[name], _NEGLIGIBLE * usual, least.get(name, 0))
        )
        for name, each in first.items()
    }


def of_changes(
    before: Arrays, first: Arrays, second: Arrays, gradients: tuple[Arrays, Arrays]
) -> dict[str, float]:
    """Compares what a step did to the weights, the statistics and the EMA.

    Adam makes a whole step even of a gradient that is only rounding. So elements whose gradients
    differ are left to the comparison of gradients.
    """
    differences: dict[str, float] = {}
    for kind in ("model/", "ema/"):
        changes: tuple[Arrays, Arrays] = {}, {}
        for name in (name for name in before if name.startswith(kind) and name in second):
            one, other = (each.get(name.removeprefix(kind), 0.0) for each in gradients)
            sound = np.abs(one - other) <= 1e-3 * np.abs(one)
            for change, after in zip(changes, (first, second), strict=True):
                change[name] = (after[name].astype(np.float64) - before[name]) * sound
        # A change that is small beside its weight is rounded with it.
        differences |= of_tensors(*changes, {n: 1e-4 * norm(before[n]) for n in changes[0]})
    return {name.removeprefix("model/"): each for name, each in differences.items()}


def of_activations(first: Iterable[np.ndarray], second: Iterable[np.ndarray]) -> float | None:
    """Returns the largest relative difference, or None if no arrays can be compared."""
    pairs = [(a, b) for a, b in zip(first, second, strict=False) if a.size == b.size > 0]
    return max((_in_any_layout(a, b) for a, b in pairs), default=None)


def _in_any_layout(first: np.ndarray, second: np.ndarray) -> float:
    """Returns the relative difference under the best permutation of the axes.

    Twins may order and merge axes as they like. If no permutation fits, sorted values are compared.
    """
    first, second = (
        np.nan_to_num(a.squeeze().astype(np.float32), False, 0, 0, 0) for a in (first, second)
    )
    orders = itertools.permutations(range(second.ndim))
    fitting = [view for view in map(second.transpose, orders) if view.shape == first.shape]
    if not fitting:
        first, fitting = np.sort(first, None), [np.sort(second, None)]
    return relative(min(norm(first - each) for each in fitting), max(norm(first), norm(second)))
