"""Defines the ViTamin encoder and decoder, and the text tower."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from twinstep_zoo.layers.torch_ops import layer_norm, unit
from twinstep_zoo.unitok.settings import Settings
from twinstep_zoo.unitok.torch_twin.blocks import Block, Conv, GeGLU, MBConv, Mlp, Up


def stage(c_in: int, c_out: int, depth: int, **first: bool) -> nn.Sequential:
    rest = (MBConv(c_out, c_out) for _ in range(depth - 1))
    return nn.Sequential(MBConv(c_in, c_out, **first), *rest)


class ConvPair(nn.Module):
    """Applies two convolutions, as the encoder's first layers or the decoder's last."""

    def __init__(self, conv1: nn.Module, width: int, c_out: int) -> None:
        super().__init__()
        self.conv1, self.norm1, self.conv2 = conv1, layer_norm(width), Conv(width, c_out)

    def hidden(self, x: Tensor) -> Tensor:
        return F.gelu(self.norm1(self.conv1(x)))

    def forward(self, x: Tensor) -> Tensor:
        return self.conv2(self.hidden(x))


class Pool(nn.Module):
    def __init__(self, c_in: int, c_out: int) -> None:
        super().__init__()
        self.norm, self.proj = layer_norm(c_in), Conv(c_in, c_out, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(self.norm(x))


class Transformer(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        width, heads = settings.widths[2], settings.heads
        self.blocks = nn.ModuleList(Block(width, heads, GeGLU) for _ in range(settings.depth))
        self.norm = layer_norm(width)

    def transform(self, maps: Tensor, paths: Tensor | None = None) -> Tensor:
        x = maps.flatten(1, 2).float()
        for number, block in enumerate(self.blocks):
            x = block(x, None if paths is None else paths[:, number])
        return self.norm(x).reshape(maps.shape)


class Encoder(Transformer):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        c1, c2, width = settings.widths
        self.stem = ConvPair(Conv(3, c1, stride=2), c1, c1)
        self.stages = nn.Sequential(stage(c1, c1, 2, down=True), stage(c1, c2, 4, down=True))
        self.pool = Pool(c2, width)
        self.pos_embed = nn.Parameter(torch.zeros(1, 1, width))  # It stays zero, as published.

    def embed(self, image: Tensor) -> Tensor:
        return self.pool(self.stages(self.stem(image)))

    def forward(self, image: Tensor, paths: Tensor | None = None) -> Tensor:
        return self.transform(self.embed(image) + self.pos_embed, paths)


class Decoder(Transformer):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        c1, c2, width = settings.widths
        self.up_conv1 = Up(width, c2)
        self.up_conv2, self.up_conv3 = stage(c2, c2, 4, up=True), stage(c2, c1, 2, up=True)
        self.up_conv4 = ConvPair(Up(c1, c1), c1, 3)

    def forward(self, maps: Tensor, paths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns the unclamped picture, and the input of the last convolution."""
        x = self.up_conv3(self.up_conv2(self.up_conv1(self.transform(maps, paths))))
        hidden = self.up_conv4.hidden(x)
        return self.up_conv4.conv2(hidden).float(), hidden


class TextEncoder(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        text = settings.text
        self.token_embedding = nn.Embedding(text.vocabulary, text.width)
        self.positional_embedding = nn.Parameter(torch.zeros(text.context, text.width))
        self.blocks = nn.ModuleList(
            Block(text.width, text.heads, Mlp, 1e-5, causal=True) for _ in range(text.depth)
        )
        self.norm = layer_norm(text.width, 1e-5)
        self.projection = nn.Linear(text.width, settings.embed_dim, bias=False)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.token_embedding(ids) + self.positional_embedding
        for block in self.blocks:
            x = block(x)
        at_the_end = x.take_along_dim(ids.argmax(1)[:, None, None], 1)[:, 0]
        return unit(self.projection(self.norm(at_the_end)).float())
