"""Builds the matrices of `resampling` on the device, since copying them would make the host wait.

Their sizes follow the batch's pictures, so a module cannot keep them in buffers.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def area(source: int, target: int, device: torch.device) -> Tensor:
    """Returns the matrix that makes each output the mean of the inputs that it overlaps."""
    return F.adaptive_avg_pool1d(torch.eye(source, device=device), target).T


def linear(source: int, target: int, device: torch.device) -> Tensor:
    """Returns the matrix that interpolates linearly between pixel centres, without antialiasing."""
    # Places are whole multiples of 1 / `unit`, so that only the last division rounds.
    unit = 2 * target
    cells = torch.arange(0, source * unit, unit, device=device)
    places = torch.arange(source - target, source * unit - target, 2 * source, device=device)
    distances = (places.clamp(0, (source - 1) * unit)[:, None] - cells).abs()
    return (unit - distances).clamp(min=0) / unit


def bicubic(source: int, factor: float, device: torch.device) -> Tensor:
    """Returns the matrix for bicubic interpolation, whose outputs lie 1 / `factor` inputs apart."""
    identity = torch.eye(source, device=device)[None, None]
    return F.interpolate(identity, scale_factor=(factor, 1), mode="bicubic")[0, 0]
