"""Builds (target, source) matrices that resample one axis, for both frameworks to multiply by."""

import functools

import numpy as np

_KEYS_A = -0.75


@functools.cache
def area(source: int, target: int) -> np.ndarray:
    """Returns the matrix that makes each output the mean of the inputs that it overlaps."""
    cells, outputs = np.arange(source), np.arange(target)[:, None]
    inside = (cells >= outputs * source // target) & (cells < -(-(outputs + 1) * source // target))
    return (inside / inside.sum(1, keepdims=True)).astype(np.float32)


@functools.cache
def linear(source: int, target: int) -> np.ndarray:
    """Returns the matrix that interpolates linearly between pixel centres, without antialiasing."""
    places = np.clip(_places(target, source / target), 0, source - 1)
    return np.maximum(0, 1 - np.abs(places - np.arange(source))).astype(np.float32)


@functools.cache
def bicubic(source: int, target: int, step: float | None = None) -> np.ndarray:
    """Returns the matrix for bicubic interpolation, with clamped borders and no antialiasing.

    Outputs lie `step` inputs apart, which is `source / target` by default.
    """
    places = _places(target, step or source / target)
    taps = np.floor(places).astype(int) + np.arange(-1, 3)
    t, a = np.abs(places - taps), _KEYS_A
    weights = np.where(t <= 1, ((a + 2) * t - a - 3) * t * t + 1, a * (((t - 5) * t + 8) * t - 4))
    matrix = np.zeros((target, source))
    np.add.at(matrix, (np.arange(target)[:, None], taps.clip(0, source - 1)), weights)
    return matrix.astype(np.float32)


def _places(target: int, step: float) -> np.ndarray:
    return (np.arange(target)[:, None] + 0.5) * step - 0.5
