"""Lists, for each aspect ratio, the token grids that describe a picture from coarse to fine."""

import functools
import itertools
from dataclasses import dataclass

import numpy as np

Grid = tuple[int, int]

SIDES = (1, 2, 4, 6, 8, 12, 16, 20, 24, 32, 40, 48, 64)
"""Lists the sides of a square picture's grids, in tokens."""
_TALL = {
    (1.25, 0.8): "3x3 5x4 10x8 15x12 20x16 25x20 30x24 35x28 45x36 55x44 70x56",
    (1.333, 0.75): "4x3 8x6 12x9 16x12 20x15 24x18 28x21 36x27 48x36 60x45 72x54",
    (1.5, 0.666): "3x2 6x4 9x6 15x10 21x14 27x18 33x22 39x26 48x32 63x42 78x52",
    (1.75, 0.571): "3x3 7x4 11x6 14x8 21x12 28x16 35x20 42x24 56x32 70x40 84x48",
    (2.0, 0.5): "4x2 6x3 10x5 16x8 22x11 30x15 38x19 46x23 60x30 74x37 90x45",
    (2.5, 0.4): "5x2 10x4 15x6 20x8 25x10 30x12 40x16 50x20 65x26 80x32 100x40",
    (3.0, 0.333): "6x2 9x3 15x5 21x7 27x9 36x12 45x15 54x18 72x24 90x30 111x37",
}


def _table() -> dict[float, tuple[Grid, ...]]:
    table = {1.0: tuple((side, side) for side in SIDES)}
    for (tall, wide), text in _TALL.items():
        pairs = (each.split("x") for each in f"1x1 2x2 {text}".split())
        table[tall] = tuple((int(h), int(w)) for h, w in pairs)
        table[wide] = tuple((w, h) for h, w in table[tall])
    return table


_GRIDS = _table()
RATIOS = tuple(sorted(_GRIDS))
"""Lists the aspect ratios as height over width, rounded as in the original."""


@dataclass(frozen=True)
class Scales:
    """Describes a ratio's first `count` grids. A sequence runs through each in turn, row by row."""

    ratio: float
    count: int

    @property
    def grids(self) -> tuple[Grid, ...]:
        return _GRIDS[self.ratio][: self.count]

    @property
    def lengths(self) -> list[int]:
        return [h * w for h, w in self.grids]

    @property
    def spans(self) -> list[slice]:
        ends = itertools.accumulate(self.lengths, initial=0)
        return [slice(*pair) for pair in itertools.pairwise(ends)]

    @property
    def levels(self) -> np.ndarray:
        """Returns the index of each token's scale."""
        return np.repeat(np.arange(self.count), self.lengths)

    def first(self, count: int | None) -> "Scales":
        return Scales(self.ratio, min(self.count, count or self.count))

    def pixels(self, per_token: int) -> Grid:
        height, width = self.grids[-1]
        return height * per_token, width * per_token

    def positions(self) -> np.ndarray:
        """Returns each token's row and column on the ratio's finest grid.

        Pictures of different sizes therefore share the same positions.
        """
        finest = np.array(_GRIDS[self.ratio][-1])
        cells = (np.indices(grid).reshape(2, -1).T * finest / grid for grid in self.grids)
        return np.round(np.concatenate(list(cells))).astype(np.int64)

    def weights(self, power: float) -> np.ndarray:
        """Returns token weights that sum to 1, in proportion to (scale length) ** -`power`."""
        weights = np.array(self.lengths, np.float64)[self.levels] ** -power
        return (weights / weights.sum()).astype(np.float32)


@functools.cache
def ending_in(grid: Grid) -> Scales | None:
    """Returns the scales whose last grid is `grid`, or None if no ratio has that grid."""
    found = [Scales(r, grids.index(grid) + 1) for r, grids in _GRIDS.items() if grid in grids]
    # A few coarse grids occur under several ratios. Take the ratio nearest to the grid's own.
    return min(found, key=lambda each: abs(each.ratio - grid[0] / grid[1]), default=None)


@functools.cache
def rotation(scales: Scales, head_size: int) -> np.ndarray:
    """Returns the cosines and sines of the rotary encoding, as (2, token, 1, head_size / 2).

    The last axis holds the rows' angles, and then the columns'.
    """
    return turns(scales.positions(), head_size).reshape(2, -1, 1, head_size // 2)


def turns(positions: np.ndarray, head_size: int) -> np.ndarray:
    """Returns the cosines and sines for rows or columns, as (2, …, head_size / 4)."""
    frequencies = 10000.0 ** (-4 * np.arange(head_size // 4) / head_size)
    angles = positions[..., None] * frequencies
    return np.stack([np.cos(angles), np.sin(angles)]).astype(np.float32)
