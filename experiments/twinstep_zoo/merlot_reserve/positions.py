"""Computes the position encoding, a set of factors that multiply queries and keys.

The factors are always float32, and `torch_positions` computes the same ones on a device. The
original meant this to be a rotary encoding. It is not one, but the released weights depend on it.
"""

import functools

import numpy as np

CHANNELS = 32
"""Sets how many channels of each head carry positions. The others are left unchanged."""
SEGMENT_UNIT = 1 / 16


def modulation(coordinates: np.ndarray) -> np.ndarray:
    """Maps coordinates, (…, axis), to the factors for queries and keys, (…, 32)."""
    *leading, axes = coordinates.shape
    frequencies = np.pi * 5 ** np.linspace(0, 1, CHANNELS // 2 // axes)
    angles = (coordinates[..., None] * frequencies).astype(np.float32)
    sin, cos = np.sin(angles), np.cos(angles)
    return np.stack([sin - cos, sin + cos], -1).reshape(*leading, CHANNELS)


def centred(count: int) -> np.ndarray:
    """Returns coordinates around zero, such as −2, −1, 1, 2, 3 for five. Zero is left for `cls`."""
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
