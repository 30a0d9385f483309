"""Computes the factors of `positions` on the device, since copying them would make the host wait.

Their number follows the batch's shapes, so a module cannot keep them in buffers.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from twinstep_zoo.merlot_reserve.positions import CHANNELS


def of_patches(rows: int, columns: int, device: torch.device) -> Tensor:
    pairs = torch.cartesian_prod(_centred(rows, device), _centred(columns, device))
    return _after_cls(pairs / (max(rows, columns) + 1))


def of_audio(patches: int, device: torch.device) -> Tensor:
    return _after_cls(_centred(patches, device)[:, None] / patches)


def of_span(tokens: int, device: torch.device) -> Tensor:
    return _after_cls(torch.arange(1, tokens + 1, device=device)[:, None] / 16)


def _centred(count: int, device: torch.device) -> Tensor:
    steps = torch.arange(count, device=device) - count // 2
    return steps + (steps >= 0)


def _after_cls(coordinates: Tensor) -> Tensor:
    count = CHANNELS // 2 // coordinates.shape[1]
    frequencies = math.pi * torch.logspace(0, 1, count, base=5, device=coordinates.device)
    angles = F.pad(coordinates, (0, 0, 1, 0))[..., None] * frequencies
    sin, cos = angles.sin(), angles.cos()
    return torch.stack([sin - cos, sin + cos], -1).flatten(1)
