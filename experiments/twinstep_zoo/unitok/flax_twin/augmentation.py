"""Augments and resizes pictures before every call of the discriminator.

Blurring, shifting, cropping and resizing are all matrix products along the rows and the columns.
"""

import math

import jax.numpy as jnp
from jax import Array

from twinstep_zoo.layers import resampling


def augment(x: Array, draws: Array, blur: Array) -> Array:
    """Applies a blur, a shift, colour jitter and a cut-out.

    Each picture has seven uniform numbers in `draws`, and its own strength in `blur`.
    """
    height, width = x.shape[1:3]
    rows, columns = _moving(height, draws[:, 0], blur), _moving(width, draws[:, 1], blur)
    x = _along_both(rows, x, columns)
    brightness, saturation, contrast = draws[:, 2:5].T[..., None, None, None]
    x = x + brightness - 0.5
    x = _spread(x, x.mean(3, keepdims=True), 2 * saturation)
    x = _spread(x, x.mean((1, 2, 3), keepdims=True), contrast + 0.5)
    hole = _hole(height, draws[:, 5])[:, :, None] & _hole(width, draws[:, 6])[:, None]
    return x * ~hole[..., None]


def fit_patches(x: Array, views: Array, patch: int) -> Array:
    """Shrinks pictures to a whole number of patches.

    `views` holds each picture's (top, left) corner for a crop, or −1 for resizing by area.
    """
    if not any(side % patch for side in x.shape[1:3]):
        return x
    rows, columns = (_viewing(x.shape[1 + n], views[:, n], patch) for n in range(2))
    return _along_both(rows, x, columns)


def _along_both(rows: Array, x: Array, columns: Array) -> Array:
    return jnp.einsum("byi,bijc,bxj->byxc", rows, x, columns, precision="highest")


def _moving(side: int, draw: Array, blur: Array) -> Array:
    """Returns matrices of shape (picture, output, input) that shift and blur one axis."""
    cells, reach = jnp.arange(side), round(side / 8)
    places = cells[:, None] + (jnp.floor(draw * (2 * reach + 1)) - reach)[:, None, None]
    sigma = (blur * math.sqrt(side / 2)).clip(1e-6)[:, None, None]

    def tap(source: Array) -> Array:
        offset = jnp.abs(source - places)
        return jnp.exp2(-((offset / sigma) ** 2)) * (offset <= 3 * sigma)

    taps = tap(cells) + tap(-cells) * (cells > 0) + tap(2 * side - 2 - cells) * (cells < side - 1)
    return taps / taps.sum(2, keepdims=True).clip(1) * ((places >= 0) & (places < side))


def _spread(x: Array, mean: Array, factor: Array) -> Array:
    return mean + (x - mean) * factor


def _hole(side: int, draw: Array) -> Array:
    size, cells = round(0.2 * side), jnp.arange(side)
    first = jnp.floor(draw[:, None] * (side + 1 - size % 2)) - size // 2
    return (cells >= first) & (cells < first + size)


def _viewing(side: int, start: Array, patch: int) -> Array:
    """Returns matrices that crop one axis from `start`, or resize it where `start` is −1."""
    cells, start = jnp.arange(side), start[:, None, None]
    crop = cells[: side - side % patch, None] + start == cells
    return jnp.where(start < 0, resampling.area(side, side - side % patch), crop)
