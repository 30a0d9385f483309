"""Defines the blocks that the encoder, the decoder, the text tower and DINOv2 are made of."""

import torch
import torch.nn.functional as F
from einops import repeat
from torch import Tensor, nn

from twinstep_zoo.layers.torch_ops import layer_norm, self_attend


class Conv(nn.Conv2d):
    """Convolves channels-last maps, which is the faster layout and the one that the norms need."""

    def __init__(self, c_in: int, c_out: int, size: int = 3, stride: int = 1, groups: int = 1):
        super().__init__(c_in, c_out, size, stride, padding=size // 2, groups=groups)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class Up(nn.Module):
    def __init__(self, c_in: int, c_out: int) -> None:
        super().__init__()
        self.conv = Conv(c_in, c_out)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(repeat(x, "b h w c -> b (h 2) (w 2) c"))


class MBConv(nn.Module):
    def __init__(self, c_in: int, c_out: int, down: bool = False, up: bool = False) -> None:
        super().__init__()
        self.down, wide = down, 4 * c_out
        self.pre_norm, self.conv1_1x1 = layer_norm(c_in), Conv(c_in, wide, 1)
        self.up = Up(wide, wide) if up else None
        self.conv2_kxk = Conv(wide, wide, stride=2 if down else 1, groups=wide)
        self.conv3_1x1 = Conv(wide, c_out, 1)
        self.shortcut = Up(c_in, c_out) if up else None
        self.expand = Conv(c_in, c_out, 1) if down and c_in != c_out else None

    def forward(self, x: Tensor) -> Tensor:
        branch = F.gelu(self.conv1_1x1(self.pre_norm(x)))
        if self.up and self.shortcut:
            branch, x = self.up(branch), self.shortcut(x)
        if self.down:
            x = F.avg_pool2d(x.movedim(3, 1), 3, 2, 1, count_include_pad=False).movedim(1, 3)
        branch = self.conv3_1x1(F.gelu(self.conv2_kxk(branch)))
        return (self.expand(x) if self.expand else x) + branch


class GeGLU(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = layer_norm(width)
        self.w0, self.w1 = nn.Linear(width, 2 * width), nn.Linear(width, 2 * width)
        self.w2 = nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        return self.w2(F.gelu(self.w0(x), approximate="tanh") * self.w1(x))


class Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x)))


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, causal: bool) -> None:
        super().__init__()
        self.heads, self.causal = heads, causal
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(self_attend(self.qkv(x), self.heads, self.causal))


class Block(nn.Module):
    """Applies a pre-norm transformer block.

    ViTamin's has a GeGLU, the text tower's is `causal`, and DINOv2's has `gains` (LayerScale).
    """

    def __init__(
        self,
        width: int,
        heads: int,
        mlp: type[GeGLU | Mlp],
        eps: float = 1e-6,
        causal: bool = False,
        gains: bool = False,
    ) -> None:
        super().__init__()
        self.norm1, self.attn = layer_norm(width, eps), Attention(width, heads, causal)
        self.norm2, self.mlp = layer_norm(width, eps), mlp(width)
        self.gamma1 = nn.Parameter(torch.ones(width)) if gains else None
        self.gamma2 = nn.Parameter(torch.ones(width)) if gains else None

    def forward(self, x: Tensor, paths: Tensor | None = None) -> Tensor:
        """Adds both branches to `x`, scaled by each example's stochastic depth factors `paths`."""
        factors = (self.gamma1, self.gamma2) if paths is None else paths.T[..., None, None]
        x = x + _scaled(self.attn(self.norm1(x)), factors[0])
        return x + _scaled(self.mlp(self.norm2(x)), factors[1])


def _scaled(branch: Tensor, factor: Tensor | None) -> Tensor:
    return branch if factor is None else branch * factor
