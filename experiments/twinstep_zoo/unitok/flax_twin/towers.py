"""Defines the ViTamin encoder and decoder, and the text tower."""

from collections.abc import Callable

import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax import Array

from twinstep_zoo.layers.flax_ops import conv, layer_norm, unit
from twinstep_zoo.unitok.flax_twin.blocks import Block, GeGLU, MBConv, Mlp, Up, gelu
from twinstep_zoo.unitok.settings import Settings


def stage(c_in: int, c_out: int, depth: int, rngs: nnx.Rngs, **first: bool) -> nnx.Sequential:
    rest = (MBConv(c_out, c_out, rngs) for _ in range(depth - 1))
    return nnx.Sequential(MBConv(c_in, c_out, rngs, **first), *rest)


class ConvPair(nnx.Module):
    """Applies two convolutions, as the encoder's first layers or the decoder's last."""

    def __init__(self, conv1: Callable[[Array], Array], width: int, c_out: int, rngs: nnx.Rngs):
        self.conv1, self.norm1 = conv1, layer_norm(width, rngs=rngs)
        self.conv2 = conv(width, c_out, rngs=rngs)

    def hidden(self, x: Array) -> Array:
        return gelu(self.norm1(self.conv1(x)))

    def __call__(self, x: Array) -> Array:
        return self.conv2(self.hidden(x))


class Pool(nnx.Module):
    def __init__(self, c_in: int, c_out: int, rngs: nnx.Rngs) -> None:
        self.norm, self.proj = layer_norm(c_in, rngs=rngs), conv(c_in, c_out, stride=2, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return self.proj(self.norm(x))


class Transformer(nnx.Module):
    def __init__(self, settings: Settings, rngs: nnx.Rngs) -> None:
        width, heads = settings.widths[2], settings.heads
        self.blocks = nnx.List([Block(width, heads, GeGLU, rngs) for _ in range(settings.depth)])
        self.norm = layer_norm(width, rngs=rngs)

    def transform(self, maps: Array, paths: Array | None = None) -> Array:
        x = rearrange(maps, "b h w c -> b (h w) c").astype(jnp.float32)
        for number, block in enumerate(self.blocks):
            x = block(x, None if paths is None else paths[:, number])
        return self.norm(x).reshape(maps.shape)


class Encoder(Transformer):
    def __init__(self, settings: Settings, rngs: nnx.Rngs) -> None:
        super().__init__(settings, rngs)
        c1, c2, width = settings.widths
        self.stem = ConvPair(conv(3, c1, stride=2, rngs=rngs), c1, c1, rngs)
        self.stages = nnx.Sequential(
            stage(c1, c1, 2, rngs, down=True), stage(c1, c2, 4, rngs, down=True)
        )
        self.pool = Pool(c2, width, rngs)
        self.pos_embed = nnx.Param(jnp.zeros((1, 1, width)))  # It stays zero, as published.

    def embed(self, image: Array) -> Array:
        return self.pool(self.stages(self.stem(image)))

    def __call__(self, image: Array, paths: Array | None = None) -> Array:
        return self.transform(self.embed(image) + self.pos_embed[...], paths)


class Decoder(Transformer):
    def __init__(self, settings: Settings, rngs: nnx.Rngs) -> None:
        super().__init__(settings, rngs)
        c1, c2, width = settings.widths
        self.up_conv1 = Up(width, c2, rngs)
        self.up_conv2 = stage(c2, c2, 4, rngs, up=True)
        self.up_conv3 = stage(c2, c1, 2, rngs, up=True)
        self.up_conv4 = ConvPair(Up(c1, c1, rngs), c1, 3, rngs)

    def __call__(self, maps: Array, paths: Array | None = None) -> tuple[Array, Array]:
        """Returns the unclamped picture, and the input of the last convolution."""
        x = self.up_conv3(self.up_conv2(self.up_conv1(self.transform(maps, paths))))
        hidden = self.up_conv4.hidden(x)
        return self.up_conv4.conv2(hidden).astype(jnp.float32), hidden


class TextEncoder(nnx.Module):
    def __init__(self, settings: Settings, rngs: nnx.Rngs) -> None:
        text = settings.text
        self.token_embedding = nnx.Embed(text.vocabulary, text.width, rngs=rngs)
        self.positional_embedding = nnx.Param(jnp.zeros((text.context, text.width)))
        self.blocks = nnx.List(
            [Block(text.width, text.heads, Mlp, rngs, 1e-5, causal=True) for _ in range(text.depth)]
        )
        self.norm = layer_norm(text.width, 1e-5, rngs=rngs)
        self.projection = nnx.Linear(text.width, settings.embed_dim, use_bias=False, rngs=rngs)

    def __call__(self, ids: Array) -> Array:
        x = self.token_embedding(ids) + self.positional_embedding[...]
        for block in self.blocks:
            x = block(x)
        at_the_end = jnp.take_along_axis(x, ids.argmax(1)[:, None, None], 1)[:, 0]
        return unit(self.projection(self.norm(at_the_end)).astype(jnp.float32))
