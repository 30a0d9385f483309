"""Gives the torch twin the arrays of `scales` without a copy from the host, which would wait."""

from collections.abc import Iterable

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn

from twinstep_zoo.infinity.scales import RATIOS, SIDES, Scales, turns


def per_token(values: Iterable[float], scales: Scales, device: torch.device) -> Tensor:
    """Repeats each scale's value for each of its tokens."""
    pairs = zip(scales.lengths, values, strict=True)
    return torch.cat([torch.full((length,), value, device=device) for length, value in pairs])


class Rotations(nn.Module):
    """Holds every ratio's positions, and the rotary encoding of every row or column."""

    positions: Tensor
    turns: Tensor

    def __init__(self, head_size: int) -> None:
        super().__init__()
        whole = [Scales(ratio, len(SIDES)).positions() for ratio in RATIOS]
        positions = np.stack([np.resize(each, (max(map(len, whole)), 2)) for each in whole])
        table = turns(np.arange(positions.max() + 1), head_size)
        self.register_buffer("positions", torch.tensor(positions).byte(), persistent=False)
        self.register_buffer("turns", torch.tensor(table), persistent=False)

    def of(self, scales: Scales) -> Tensor:
        """Returns what `scales.rotation` does."""
        positions = self.positions[RATIOS.index(scales.ratio), : sum(scales.lengths)]
        return rearrange(self.turns[:, positions.long()], "two n side d -> two n 1 (side d)")
