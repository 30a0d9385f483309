"""What queries and keys are multiplied by. Always float32, and made on the host for both twins.

This was meant to be a rotary encoding and is not one, but the released weights depend on it.
"""

import functools

import numpy as np

CHANNELS = 32
"""Of each head. The others are left as they are."""
SEGMENT_UNIT = 1 / 16


def modulation(coordinates: np.ndarray) -> np.ndarray:
    """From (…, axis) to (…, 32)."""
    *leading, axes = coordinates.shape
    frequencies = np.pi * 5 ** np.linspace(0, 1, CHANNELS // 2 // axes)
    angles = (coordinates[..., None] * frequencies).astype(np.float32)
    sin, cos = np.sin(angles), np.cos(angles)
    return np.stack([sin - cos, sin + cos], -1).reshape(*leading, CHANNELS)


def centred(count: int) -> np.ndarray:
    """−2, −1, 1, 2, 3 for five. Zero is left for `cls`."""
    steps = np.arange(count) - count // 2
    return steps + (steps >= 0)


def grid(rows: int, columns: int) -> np.ndarray:
    pairs = np.stack(np.meshgrid(centred(rows), centred(columns), indexing="ij"), -1)
    return pairs.reshape(-1, 2) / (max(rows, columns) + 1)


@functools.cache
def of_patches(rows: int, columns: int) -> np.ndarray:
    return _after_cls(grid(rows, columns))


@functools.cache
def of_audio(patches: int) -> np.ndarray:
    return _after_cls(centred(patches)[:, None] / patches)


@functools.cache
def of_span(tokens: int) -> np.ndarray:
    return _after_cls(np.arange(1, tokens + 1)[:, None] / 16)


def _after_cls(coordinates: np.ndarray) -> np.ndarray:
    return modulation(np.pad(coordinates, [(1, 0), (0, 0)]))
