"""Arranges pictures side by side in a contact sheet."""

import numpy as np
from einops import rearrange, repeat

_SMALLEST_SIDE, _GAP = 64, 2


def to_bytes(images: np.ndarray) -> np.ndarray:
    """Converts floats in [−1, 1] to bytes. Bytes are returned unchanged."""
    if images.dtype == np.uint8:
        return images
    return np.round(127.5 * (np.clip(np.nan_to_num(images), -1, 1) + 1)).astype(np.uint8)


def sheet(rows: np.ndarray) -> np.ndarray:
    """Tiles (row, column, height, width, channel) into one picture. Small tiles are enlarged."""
    pixels = to_bytes(rows[..., :3] if rows.shape[-1] >= 3 else rows[..., :1])
    zoom = -(-_SMALLEST_SIDE // rows.shape[2])
    pixels = repeat(pixels, "row n h w c -> row n (h i) (w j) c", i=zoom, j=zoom)
    gaps = [(0, 0), (0, 0), (_GAP, _GAP), (_GAP, _GAP), (0, 0)]
    return rearrange(np.pad(pixels, gaps, constant_values=255), "row n h w c -> (row h) (n w) c")
