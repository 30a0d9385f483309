"""Defines the discriminator: a frozen DINOv2, and the trainable heads that read its tokens."""

import math

import torch
import torch.nn.functional as F
from einops import einsum
from torch import Tensor, nn

from twinstep_zoo.layers.torch_ops import layer_norm
from twinstep_zoo.layers.torch_resampling import bicubic
from twinstep_zoo.unitok.dino import MEAN, STD, position_factor
from twinstep_zoo.unitok.settings import Discriminator
from twinstep_zoo.unitok.torch_twin.blocks import Block, Mlp


class Dino(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, settings: Discriminator) -> None:
        super().__init__()
        self.taps, self.grid, width = settings.taps, settings.grid, settings.width
        self.patch_embed = nn.Conv2d(3, width, settings.patch, settings.patch)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.pos_embed = nn.Parameter(torch.zeros(1, 1 + self.grid**2, width))
        self.blocks = nn.ModuleList(
            Block(width, settings.heads, Mlp, gains=True) for _ in range(settings.depth)
        )
        # The heads use neither of these, but both are part of the published network.
        self.mask_token, self.norm = nn.Parameter(torch.zeros(1, width)), layer_norm(width)
        self.register_buffer("mean", torch.tensor(MEAN), persistent=False)
        self.register_buffer("std", torch.tensor(STD), persistent=False)

    def forward(self, image: Tensor) -> list[Tensor]:
        """Returns the tokens after each tapped block, class token first, for images in [−1, 1]."""
        image = ((image + 1) / 2 - self.mean) / self.std
        maps = self.patch_embed(image.movedim(3, 1)).movedim(1, 3)
        patches = (maps + self._positions(*maps.shape[1:3])).flatten(1, 2)
        first = (self.cls_token + self.pos_embed[:, :1]).expand(len(image), -1, -1)
        x, tapped = torch.cat([first, patches], 1), []
        for block in self.blocks:
            tapped.append(x := block(x))
        return [tapped[number] for number in self.taps]

    def _positions(self, height: int, width: int) -> Tensor:
        stored = self.pos_embed[0, 1:].unflatten(0, (self.grid, self.grid))
        if height == width == self.grid:
            return stored
        rows, columns = (
            bicubic(self.grid, position_factor(self.grid, side), stored.device).to(stored.dtype)
            for side in (height, width)
        )
        return einsum(columns, einsum(rows, stored, "y i, i j c -> y j c"), "x j, y j c -> y x c")


class Unit(nn.Module):
    def __init__(self, settings: Discriminator, kernel: int) -> None:
        super().__init__()
        width = settings.width
        self.conv = nn.Conv1d(width, width, kernel, padding=kernel // 2, padding_mode="circular")
        self.norm = nn.GroupNorm(settings.groups, width, 1e-6)

    def forward(self, x: Tensor) -> Tensor:
        return F.leaky_relu(self.norm(self.conv(x)), 0.2)


class Head(nn.Module):
    def __init__(self, settings: Discriminator) -> None:
        super().__init__()
        self.stem, self.body = Unit(settings, 1), Unit(settings, settings.kernel)
        self.logit = nn.Conv1d(settings.width, 1, 1)

    def forward(self, tokens: Tensor) -> Tensor:
        """Returns a logit for each patch."""
        x = self.stem((tokens[:, 1:] + tokens[:, :1]).transpose(1, 2))
        return self.logit((x + self.body(x)) / math.sqrt(2))[:, 0].float()
