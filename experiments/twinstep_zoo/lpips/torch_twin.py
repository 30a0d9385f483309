"""Implements LPIPS in torch. Pictures are (batch, channel, height, width), in [−1, 1]."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from twinstep_zoo.layers.torch_losses import per_example
from twinstep_zoo.layers.torch_ops import conv, float32
from twinstep_zoo.lpips import DEPTHS, SCALE, SHIFT, Lpips


class Group(nn.Module):
    def __init__(self, c_in: int, c_out: int, depth: int, pools: bool) -> None:
        super().__init__()
        self.pools = pools
        self.convs = nn.ModuleList(conv(c, c_out) for c in [c_in] + [c_out] * (depth - 1))
        self.mix = nn.Conv2d(c_out, 1, 1, bias=False)

    def forward(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        a, b = self._features(a), self._features(b)
        return a, b, per_example(self.mix((_normalised(a) - _normalised(b)).square()))

    def _features(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(x, 2) if self.pools else x
        for layer in self.convs:
            x = layer(x).relu()
        return x


def _normalised(x: Tensor) -> Tensor:
    return x / ((x.square().sum(1, keepdim=True) + 1e-9).sqrt() + 1e-10)


class Distance(nn.Module):
    shift: Tensor
    scale: Tensor

    def __init__(self, settings: Lpips) -> None:
        super().__init__()
        widths = (3, *settings.widths)
        self.groups = nn.ModuleList(
            Group(widths[n], widths[n + 1], depth, pools=n > 0) for n, depth in enumerate(DEPTHS)
        )
        self.register_buffer("shift", torch.tensor(SHIFT)[:, None, None], persistent=False)
        self.register_buffer("scale", torch.tensor(SCALE)[:, None, None], persistent=False)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        """Returns the distance between each pair of pictures, computed in float32."""
        a, b = ((each.float() - self.shift) / self.scale for each in (a, b))
        total = a.new_zeros(())
        with float32(a):
            for group in self.groups:
                a, b, distance = group(a, b)
                total = total + distance
        return total
