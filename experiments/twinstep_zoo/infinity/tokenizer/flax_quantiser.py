"""Quantises features into residual bits on ever finer grids, in JAX.

Feature maps are (batch, height, width, channel).
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax import Array

from twinstep_jax.collectives import all_sum
from twinstep_zoo.infinity.scales import Grid, Scales
from twinstep_zoo.layers.flax_ops import unit
from twinstep_zoo.layers.resampling import area, linear


def resampled(x: Array, grid: Sequence[int], kind: Callable[[int, int], np.ndarray]) -> Array:
    if x.shape[1:3] == tuple(grid):
        return x
    rows, columns = (kind(n, m) for n, m in zip(x.shape[1:3], grid, strict=True))
    # The result's signs become bits, and by default accelerators round a product's inputs.
    return jnp.einsum("ih,jw,bhwc->bijc", rows, columns, x, precision="highest")


def corner(bits: Array) -> Array:
    """Returns the point on the unit sphere that a token's bits stand for."""
    return (2 * bits.astype(jnp.float32) - 1) / math.sqrt(bits.shape[-1])


class Canvas:
    """Accumulates the sum of the scales so far. With `patch` 2, a token holds 2×2 of its cells."""

    def __init__(self, blank: Array, patch: int) -> None:
        self.total, self.patch = blank, patch

    def missing(self, features: Array, grid: Grid) -> Array:
        """Returns, as tokens on `grid`, the bits that bring the sum nearest to `features`."""
        return self._folded(resampled(features - self.total, self._cells(grid), area) > 0)

    def add(self, bits: Array, grid: Grid) -> None:
        p = self.patch
        bits = rearrange(bits, "b (h w) (c y x) -> b (h y) (w x) c", h=grid[0], y=p, x=p)
        self.total = self.total + resampled(corner(bits), self.total.shape[1:3], linear)

    def tokens(self, grid: Grid) -> Array:
        """Returns the sum resampled to `grid`, as the transformer's input tokens for that scale."""
        return self._folded(resampled(self.total, self._cells(grid), linear))

    def _cells(self, grid: Grid) -> Grid:
        return grid[0] * self.patch, grid[1] * self.patch

    def _folded(self, cells: Array) -> Array:
        return rearrange(cells, "b (h y) (w x) c -> b (h w) (c y x)", y=self.patch, x=self.patch)


def tokenise(
    features: Array, scales: Scales, patch: int = 1, flips: Array | None = None
) -> tuple[Array, Array, Array]:
    """Returns the inputs of all tokens but the first, the bits of all, and the sum of the scales.

    `flips` corrupt the sum and never the labels, so later labels make up for earlier mistakes.
    """
    canvas, inputs, labels = Canvas(jnp.zeros_like(features), patch), [], []
    for grid, span in zip(scales.grids, scales.spans, strict=True):
        inputs.append(canvas.tokens(grid))
        labels.append(bits := canvas.missing(features, grid))
        canvas.add(bits if flips is None else bits ^ flips[:, span], grid)
    return jnp.concatenate(inputs, 1)[:, 1:], jnp.concatenate(labels, 1), canvas.total


def quantise(
    features: Array, grids: Sequence[Grid], keep: Array, weight: Array
) -> tuple[Array, Array]:
    """Returns the sum of the kept scales and each scale's loss, for training the tokenizer.

    `keep` and the loss are (batch, scale). `weight` keeps padding out of the batch's statistics.
    """
    total, losses = jnp.zeros_like(features), []
    examples = jnp.maximum(all_sum(weight.sum()), 1)
    for grid, kept in zip(grids, keep.T, strict=True):
        u = unit(resampled(features - total, grid, area))
        q = corner(u > 0)
        code = resampled(u + jax.lax.stop_gradient(q - u), features.shape[1:3], linear)
        total = total + kept[:, None, None, None] * code
        p = jax.nn.sigmoid(-400 * u / math.sqrt(u.shape[-1]))
        usage = all_sum(weight @ p.mean((1, 2))) / examples
        entropy = _entropy(p).mean((1, 2)) - _entropy(usage)
        losses.append(0.25 * jnp.square(u - q).mean((1, 2, 3)) + 0.001 * entropy)
    return total, jnp.stack(losses, 1)


def _entropy(p: Array) -> Array:
    # Without the maximum, the compiler would add 1e-8 to the 1 first, and lose it to rounding.
    rest = jnp.maximum(1 - p, 0)
    return -(p * jnp.log(p + 1e-8) + rest * jnp.log(rest + 1e-8)).sum(-1)
