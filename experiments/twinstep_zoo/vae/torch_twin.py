"""Implements the VAE encoder in torch. It takes and returns (batch, height, width, channel)."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from einops import rearrange
from torch import nn
from torch.nn import functional as F

from twinstep.weights import Tensors
from twinstep_lightning.attention import attend
from twinstep_lightning.modules import filled
from twinstep_zoo.layers.torch_residual import Residual
from twinstep_zoo.vae.source import EPS, VaeShape


def norm(channels: int, shape: VaeShape) -> nn.GroupNorm:
    return nn.GroupNorm(shape.norm_num_groups, channels, eps=EPS)


class Resnet(Residual):
    def __init__(self, c_in: int, c_out: int, shape: VaeShape) -> None:
        super().__init__(c_in, c_out, shape.norm_num_groups, EPS, "conv_shortcut")


class Downsample(nn.Module):
    def __init__(self, c: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(c, c, 3, stride=2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.conv(F.pad(x, (0, 1, 0, 1)))


class Level(nn.Module):
    def __init__(self, c_in: int, c_out: int, last: bool, shape: VaeShape) -> None:
        super().__init__()
        widths = [c_in] + [c_out] * (shape.layers_per_block - 1)
        self.resnets = nn.ModuleList([Resnet(width, c_out, shape) for width in widths])
        self.downsamplers = nn.ModuleList([] if last else [Downsample(c_out)])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in (*self.resnets, *self.downsamplers):
            x = layer(x)
        return x


class Attention(nn.Module):
    def __init__(self, c: int, shape: VaeShape) -> None:
        super().__init__()
        self.group_norm = norm(c, shape)
        self.to_q, self.to_k, self.to_v = (nn.Linear(c, c) for _ in range(3))
        self.to_out = nn.Sequential(nn.Linear(c, c))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = rearrange(self.group_norm(x), "b c h w -> b (h w) 1 c")
        mixed = attend(self.to_q(tokens), self.to_k(tokens), self.to_v(tokens))
        return x + rearrange(self.to_out(mixed), "b (h w) 1 c -> b c h w", h=x.shape[2])


class Middle(nn.Module):
    def __init__(self, c: int, shape: VaeShape) -> None:
        super().__init__()
        self.resnets = nn.ModuleList([Resnet(c, c, shape) for _ in range(2)])
        self.attentions = nn.ModuleList([Attention(c, shape)])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.resnets[1](self.attentions[0](self.resnets[0](x)))


class Encoder(nn.Module):
    def __init__(self, shape: VaeShape) -> None:
        super().__init__()
        widths = shape.block_out_channels
        pairs = enumerate(itertools.pairwise((widths[0], *widths)), 1)
        self.conv_in = nn.Conv2d(shape.in_channels, widths[0], 3, padding=1)
        self.down_blocks = nn.ModuleList(
            [Level(*pair, n == len(widths), shape) for n, pair in pairs]
        )
        self.mid_block = Middle(widths[-1], shape)
        self.conv_norm_out = norm(widths[-1], shape)
        self.conv_out = nn.Conv2d(widths[-1], 2 * shape.latent_channels, 3, padding=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.conv_in(x)
        for level in self.down_blocks:
            x = level(x)
        return self.conv_out(F.silu(self.conv_norm_out(self.mid_block(x))))


class VaeEncoder(nn.Module):
    def __init__(self, shape: VaeShape) -> None:
        super().__init__()
        moments = 2 * shape.latent_channels
        self.encoder, self.quant_conv = Encoder(shape), nn.Conv2d(moments, moments, 1)

    def forward(self, image: torch.Tensor, noise: torch.Tensor | float) -> torch.Tensor:
        """Returns a posterior sample for an image in [−1, 1]. A `noise` of 0 gives the mean."""
        moments = self.quant_conv(self.encoder(image.permute(0, 3, 1, 2).contiguous())).float()
        mean, log_variance = moments.permute(0, 2, 3, 1).chunk(2, dim=-1)
        return mean + torch.exp(0.5 * log_variance.clamp(-30, 20)) * noise


def sampler(shape: VaeShape, weights: Tensors) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Returns the encoder as a function of NumPy images and noise, which runs on one device."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    encoder = filled(lambda: VaeEncoder(shape), weights).requires_grad_(False).to(device)
    return lambda *arrays: encoder(*(torch.tensor(a, device=device) for a in arrays)).cpu().numpy()
