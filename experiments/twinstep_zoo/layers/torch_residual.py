"""Defines the residual block of latent diffusion's autoencoders, as `flax_residual` does."""

import torch.nn.functional as F
from torch import Tensor, nn

from twinstep_zoo.layers.torch_ops import conv


class Residual(nn.Module):
    def __init__(self, c_in: int, c_out: int, groups: int, eps: float, shortcut: str) -> None:
        """Names the shortcut convolution `shortcut`, as its name varies among released weights."""
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(groups, c_in, eps), conv(c_in, c_out)
        self.norm2, self.conv2 = nn.GroupNorm(groups, c_out, eps), conv(c_out, c_out)
        self.shortcut = shortcut if c_in != c_out else None
        if self.shortcut:
            setattr(self, shortcut, conv(c_in, c_out, 1))

    def forward(self, x: Tensor) -> Tensor:
        branch = self.conv2(F.silu(self.norm2(self.conv1(F.silu(self.norm1(x))))))
        return branch + (getattr(self, self.shortcut)(x) if self.shortcut else x)
