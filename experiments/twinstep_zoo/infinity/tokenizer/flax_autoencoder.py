"""Defines the tokenizer's encoder and decoder in Flax NNX.

Both take and return (batch, height, width, channel).
"""

import functools
from collections.abc import Callable

import jax
import numpy as np
from einops import repeat
from flax import nnx
from jax import Array

from twinstep.weights import Tensors
from twinstep_jax.modules import filled
from twinstep_zoo.infinity.tokenizer.shape import EPS, TokenizerShape
from twinstep_zoo.layers.flax_ops import conv, float32, group_norm, signed
from twinstep_zoo.layers.flax_residual import Residual


def norm(channels: int, shape: TokenizerShape, rngs: nnx.Rngs) -> nnx.GroupNorm:
    return group_norm(channels, shape.groups, EPS, rngs=rngs)


def residual(c_in: int, c_out: int, shape: TokenizerShape, rngs: nnx.Rngs) -> Residual:
    return Residual(c_in, c_out, shape.groups, EPS, "nin_shortcut", rngs)


class Middle(nnx.Module):
    def __init__(self, c: int, shape: TokenizerShape, rngs: nnx.Rngs) -> None:
        self.block_1, self.block_2 = residual(c, c, shape, rngs), residual(c, c, shape, rngs)

    def __call__(self, x: Array) -> Array:
        return self.block_2(self.block_1(x))


class Down(nnx.Module):
    def __init__(
        self, c_in: int, c_out: int, halves: bool, shape: TokenizerShape, rngs: nnx.Rngs
    ) -> None:
        widths, after = [c_in] + [c_out] * (shape.res_blocks - 1), ((0, 1), (0, 1))
        self.block = nnx.List([residual(c, c_out, shape, rngs) for c in widths])
        self.downsample = (
            nnx.Conv(c_out, c_out, (3, 3), 2, padding=after, rngs=rngs) if halves else None
        )

    def __call__(self, x: Array) -> Array:
        for block in self.block:
            x = block(x)
        return x if self.downsample is None else self.downsample(x)


class Up(nnx.Module):
    def __init__(
        self, c_in: int, c_out: int, doubles: bool, shape: TokenizerShape, rngs: nnx.Rngs
    ) -> None:
        widths = [c_in] + [c_out] * shape.res_blocks
        self.block = nnx.List([residual(c, c_out, shape, rngs) for c in widths])
        self.upsample = conv(c_out, c_out, rngs=rngs) if doubles else None

    def __call__(self, x: Array) -> Array:
        for block in self.block:
            x = block(x)
        if self.upsample is None:
            return x
        return self.upsample(repeat(x, "b h w c -> b (h 2) (w 2) c"))


class Encoder(nnx.Module):
    def __init__(self, shape: TokenizerShape, rngs: nnx.Rngs) -> None:
        last, width = len(shape.down) - 1, shape.down[-1][1]
        self.conv_in = conv(3, shape.base_channels, rngs=rngs)
        self.down = nnx.List([Down(*c, n < last, shape, rngs) for n, c in enumerate(shape.down)])
        self.mid = Middle(width, shape, rngs)
        self.norm_out, self.conv_out = norm(width, shape, rngs), conv(width, shape.bits, rngs=rngs)

    def __call__(self, image: Array) -> Array:
        x = self.conv_in(image)
        for level in self.down:
            x = level(x)
        return self.conv_out(nnx.silu(self.norm_out(self.mid(x))))


class Decoder(nnx.Module):
    def __init__(self, shape: TokenizerShape, rngs: nnx.Rngs) -> None:
        first, width = shape.up[-1][0], shape.up[0][1]
        self.conv_in = conv(shape.bits, first, rngs=rngs)
        self.mid = Middle(first, shape, rngs)
        self.up = nnx.List([Up(*c, n > 0, shape, rngs) for n, c in enumerate(shape.up)])
        self.norm_out, self.conv_out = norm(width, shape, rngs), conv(width, 3, rngs=rngs)

    def __call__(self, code: Array) -> Array:
        x = self.mid(self.conv_in(code))
        for level in reversed(self.up):
            x = level(x)
        return self.conv_out(nnx.silu(self.norm_out(x)))


class Autoencoder(nnx.Module):
    def __init__(self, shape: TokenizerShape, rngs: nnx.Rngs) -> None:
        self.encoder, self.decoder = Encoder(shape, rngs), Decoder(shape, rngs)
        float32(self)


def encoding(shape: TokenizerShape, weights: Tensors) -> Callable[[np.ndarray], np.ndarray]:
    """Returns the encoder as a function of NumPy bytes, which runs in float32 on one device."""
    graph, state = nnx.split(filled(functools.partial(Encoder, shape), weights))
    compiled = jax.jit(lambda state, image: nnx.merge(graph, state)(signed(image)))

    def encode(image: np.ndarray) -> np.ndarray:
        with jax.default_matmul_precision("float32"):
            return np.asarray(compiled(state, image))

    return encode
