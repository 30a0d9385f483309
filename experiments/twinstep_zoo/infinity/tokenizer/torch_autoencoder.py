"""Defines the tokenizer's encoder and decoder in torch.

Both take and return (batch, height, width, channel).
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from twinstep.weights import Tensors
from twinstep_lightning.modules import filled
from twinstep_zoo.infinity.tokenizer.shape import EPS, TokenizerShape
from twinstep_zoo.layers.torch_ops import conv, signed
from twinstep_zoo.layers.torch_residual import Residual


def norm(channels: int, shape: TokenizerShape) -> nn.GroupNorm:
    return nn.GroupNorm(shape.groups, channels, EPS)


def residual(c_in: int, c_out: int, shape: TokenizerShape) -> Residual:
    return Residual(c_in, c_out, shape.groups, EPS, "nin_shortcut")


class Middle(nn.Module):
    def __init__(self, c: int, shape: TokenizerShape) -> None:
        super().__init__()
        self.block_1, self.block_2 = residual(c, c, shape), residual(c, c, shape)

    def forward(self, x: Tensor) -> Tensor:
        return self.block_2(self.block_1(x))


class Down(nn.Module):
    def __init__(self, c_in: int, c_out: int, halves: bool, shape: TokenizerShape) -> None:
        super().__init__()
        widths = [c_in] + [c_out] * (shape.res_blocks - 1)
        self.block = nn.ModuleList(residual(c, c_out, shape) for c in widths)
        self.downsample = nn.Conv2d(c_out, c_out, 3, stride=2) if halves else None

    def forward(self, x: Tensor) -> Tensor:
        for block in self.block:
            x = block(x)
        return x if self.downsample is None else self.downsample(F.pad(x, (0, 1, 0, 1)))


class Up(nn.Module):
    def __init__(self, c_in: int, c_out: int, doubles: bool, shape: TokenizerShape) -> None:
        super().__init__()
        widths = [c_in] + [c_out] * shape.res_blocks
        self.block = nn.ModuleList(residual(c, c_out, shape) for c in widths)
        self.upsample = conv(c_out, c_out) if doubles else None

    def forward(self, x: Tensor) -> Tensor:
        for block in self.block:
            x = block(x)
        return x if self.upsample is None else self.upsample(F.interpolate(x, scale_factor=2))


class Encoder(nn.Module):
    def __init__(self, shape: TokenizerShape) -> None:
        super().__init__()
        last, width = len(shape.down) - 1, shape.down[-1][1]
        self.conv_in = conv(3, shape.base_channels)
        self.down = nn.ModuleList(Down(*c, n < last, shape) for n, c in enumerate(shape.down))
        self.mid = Middle(width, shape)
        self.norm_out, self.conv_out = norm(width, shape), conv(width, shape.bits)

    def forward(self, image: Tensor) -> Tensor:
        x = self.conv_in(image.permute(0, 3, 1, 2))
        for level in self.down:
            x = level(x)
        return self.conv_out(F.silu(self.norm_out(self.mid(x)))).permute(0, 2, 3, 1)


class Decoder(nn.Module):
    def __init__(self, shape: TokenizerShape) -> None:
        super().__init__()
        first, width = shape.up[-1][0], shape.up[0][1]
        self.conv_in = conv(shape.bits, first)
        self.mid = Middle(first, shape)
        self.up = nn.ModuleList(Up(*c, n > 0, shape) for n, c in enumerate(shape.up))
        self.norm_out, self.conv_out = norm(width, shape), conv(width, 3)

    def forward(self, code: Tensor) -> Tensor:
        x = self.mid(self.conv_in(code.permute(0, 3, 1, 2)))
        for level in reversed(self.up):
            x = level(x)
        return self.conv_out(F.silu(self.norm_out(x))).permute(0, 2, 3, 1)


class Autoencoder(nn.Module):
    def __init__(self, shape: TokenizerShape) -> None:
        super().__init__()
        self.encoder, self.decoder = Encoder(shape), Decoder(shape)


def encoding(shape: TokenizerShape, weights: Tensors) -> Callable[[np.ndarray], np.ndarray]:
    """Returns the encoder as a function of NumPy bytes, which runs in float32 on one device."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    encoder = filled(lambda: Encoder(shape), weights).requires_grad_(False).to(device)

    def encode(image: np.ndarray) -> np.ndarray:
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            return np.asarray(encoder(signed(torch.tensor(image, device=device))).cpu().numpy())

    return encode
