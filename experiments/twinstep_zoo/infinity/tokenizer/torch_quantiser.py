"""Quantises features into residual bits on ever finer grids, in torch.

Feature maps are (batch, height, width, channel).
"""

import math
from collections.abc import Callable, Sequence

import torch
from einops import rearrange
from torch import Tensor

from twinstep_lightning.collectives import all_sum
from twinstep_zoo.infinity.scales import Grid, Scales
from twinstep_zoo.layers.torch_ops import unit
from twinstep_zoo.layers.torch_resampling import area, linear


def resampled(x: Tensor, grid: Sequence[int], kind: Callable[..., Tensor]) -> Tensor:
    if x.shape[1:3] == tuple(grid):
        return x
    rows, columns = (
        kind(n, m, x.device).to(x.dtype) for n, m in zip(x.shape[1:3], grid, strict=True)
    )
    return torch.einsum("jw,biwc->bijc", columns, torch.einsum("ih,bhwc->biwc", rows, x))


def corner(bits: Tensor) -> Tensor:
    """Returns the point on the unit sphere that a token's bits stand for."""
    return (2 * bits.float() - 1) / math.sqrt(bits.shape[-1])


class Canvas:
    """Accumulates the sum of the scales so far. With `patch` 2, a token holds 2×2 of its cells."""

    def __init__(self, blank: Tensor, patch: int) -> None:
        self.total, self.patch = blank, patch

    def missing(self, features: Tensor, grid: Grid) -> Tensor:
        """Returns, as tokens on `grid`, the bits that bring the sum nearest to `features`."""
        return self._folded(resampled(features - self.total, self._cells(grid), area) > 0)

    def add(self, bits: Tensor, grid: Grid) -> None:
        p = self.patch
        bits = rearrange(bits, "b (h w) (c y x) -> b (h y) (w x) c", h=grid[0], y=p, x=p)
        self.total = self.total + resampled(corner(bits), self.total.shape[1:3], linear)

    def tokens(self, grid: Grid) -> Tensor:
        """Returns the sum resampled to `grid`, as the transformer's input tokens for that scale."""
        return self._folded(resampled(self.total, self._cells(grid), linear))

    def _cells(self, grid: Grid) -> Grid:
        return grid[0] * self.patch, grid[1] * self.patch

    def _folded(self, cells: Tensor) -> Tensor:
        return rearrange(cells, "b (h y) (w x) c -> b (h w) (c y x)", y=self.patch, x=self.patch)


def tokenise(
    features: Tensor, scales: Scales, patch: int = 1, flips: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the inputs of all tokens but the first, the bits of all, and the sum of the scales.

    `flips` corrupt the sum and never the labels, so later labels make up for earlier mistakes.
    """
    canvas, inputs, labels = Canvas(torch.zeros_like(features), patch), [], []
    for grid, span in zip(scales.grids, scales.spans, strict=True):
        inputs.append(canvas.tokens(grid))
        labels.append(bits := canvas.missing(features, grid))
        canvas.add(bits if flips is None else bits ^ flips[:, span], grid)
    return torch.cat(inputs, 1)[:, 1:], torch.cat(labels, 1), canvas.total


def quantise(
    features: Tensor, grids: Sequence[Grid], keep: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the sum of the kept scales and each scale's loss, for training the tokenizer.

    `keep` and the loss are (batch, scale). `weight` keeps padding out of the batch's statistics.
    """
    total, losses = torch.zeros_like(features), []
    examples = all_sum(weight.sum()).clamp(min=1)
    for grid, kept in zip(grids, keep.T, strict=True):
        u = unit(resampled(features - total, grid, area))
        q = corner(u > 0)
        code = resampled(u + (q - u).detach(), features.shape[1:3], linear)
        total = total + kept[:, None, None, None] * code
        p = torch.sigmoid(-400 * u / math.sqrt(u.shape[-1]))
        usage = all_sum(weight @ p.mean((1, 2))) / examples
        entropy = _entropy(p).mean((1, 2)) - _entropy(usage)
        losses.append(0.25 * (u - q).square().mean((1, 2, 3)) + 0.001 * entropy)
    return total, torch.stack(losses, 1)


def _entropy(p: Tensor) -> Tensor:
    rest = (1 - p).clamp(min=0)
    return -(p * (p + 1e-8).log() + rest * (rest + 1e-8).log()).sum(-1)
