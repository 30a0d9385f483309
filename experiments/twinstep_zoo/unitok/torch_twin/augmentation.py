"""Augments and resizes pictures before every call of the discriminator.

Blurring, shifting, cropping and resizing are all matrix products along the rows and the columns.
"""

import math

import torch
from einops import einsum
from torch import Tensor

from twinstep_zoo.layers import torch_resampling


def augment(x: Tensor, draws: Tensor, blur: Tensor) -> Tensor:
    """Applies a blur, a shift, colour jitter and a cut-out.

    Each picture has seven uniform numbers in `draws`, and its own strength in `blur`.
    """
    height, width = x.shape[1:3]
    rows, columns = _moving(height, draws[:, 0], blur), _moving(width, draws[:, 1], blur)
    x = _along_both(rows, x, columns)
    brightness, saturation, contrast = draws[:, 2:5].T[..., None, None, None]
    x = x + brightness - 0.5
    x = _spread(x, x.mean(3, keepdim=True), 2 * saturation)
    x = _spread(x, x.mean((1, 2, 3), keepdim=True), contrast + 0.5)
    hole = _hole(height, draws[:, 5])[:, :, None] & _hole(width, draws[:, 6])[:, None]
    return x * ~hole[..., None]


def fit_patches(x: Tensor, views: Tensor, patch: int) -> Tensor:
    """Shrinks pictures to a whole number of patches.

    `views` holds each picture's (top, left) corner for a crop, or −1 for resizing by area.
    """
    if not any(side % patch for side in x.shape[1:3]):
        return x
    rows, columns = (_viewing(x.shape[1 + n], views[:, n], patch) for n in range(2))
    return _along_both(rows, x, columns)


def _along_both(rows: Tensor, x: Tensor, columns: Tensor) -> Tensor:
    return einsum(
        columns, einsum(rows, x, "b y i, b i j c -> b y j c"), "b x j, b y j c -> b y x c"
    )


def _moving(side: int, draw: Tensor, blur: Tensor) -> Tensor:
    """Returns matrices of shape (picture, output, input) that shift and blur one axis."""
    cells, reach = torch.arange(side, device=draw.device), round(side / 8)
    places = cells[:, None] + ((draw * (2 * reach + 1)).floor() - reach)[:, None, None]
    sigma = (blur * math.sqrt(side / 2)).clamp(min=1e-6)[:, None, None]

    def tap(source: Tensor) -> Tensor:
        offset = (source - places).abs()
        return torch.exp2(-(offset / sigma).square()) * (offset <= 3 * sigma)

    taps = tap(cells) + tap(-cells) * (cells > 0) + tap(2 * side - 2 - cells) * (cells < side - 1)
    return taps / taps.sum(2, keepdim=True).clamp(min=1) * ((places >= 0) & (places < side))


def _spread(x: Tensor, mean: Tensor, factor: Tensor) -> Tensor:
    return mean + (x - mean) * factor


def _hole(side: int, draw: Tensor) -> Tensor:
    size, cells = round(0.2 * side), torch.arange(side, device=draw.device)
    first = (draw[:, None] * (side + 1 - size % 2)).floor() - size // 2
    return (cells >= first) & (cells < first + size)


def _viewing(side: int, start: Tensor, patch: int) -> Tensor:
    """Returns matrices that crop one axis from `start`, or resize it where `start` is −1."""
    cells, start = torch.arange(side, device=start.device), start[:, None, None]
    crop = cells[: side - side % patch, None] + start == cells
    area = torch_resampling.area(side, side - side % patch, start.device)
    return torch.where(start < 0, area, crop)
