"""Defines the blocks that the encoder, the decoder, the text tower and DINOv2 are made of."""

import functools

import jax.numpy as jnp
from einops import repeat
from flax import nnx
from jax import Array

from twinstep_zoo.layers.flax_ops import conv, layer_norm, self_attend

gelu = functools.partial(nnx.gelu, approximate=False)


class Up(nnx.Module):
    def __init__(self, c_in: int, c_out: int, rngs: nnx.Rngs) -> None:
        self.conv = conv(c_in, c_out, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return self.conv(repeat(x, "b h w c -> b (h 2) (w 2) c"))


class MBConv(nnx.Module):
    def __init__(
        self, c_in: int, c_out: int, rngs: nnx.Rngs, down: bool = False, up: bool = False
    ) -> None:
        self.down, wide = down, 4 * c_out
        self.pre_norm, self.conv1_1x1 = layer_norm(c_in, rngs=rngs), conv(c_in, wide, 1, rngs=rngs)
        self.up = Up(wide, wide, rngs) if up else None
        self.conv2_kxk = conv(wide, wide, stride=2 if down else 1, groups=wide, rngs=rngs)
        self.conv3_1x1 = conv(wide, c_out, 1, rngs=rngs)
        self.shortcut = Up(c_in, c_out, rngs) if up else None
        self.expand = conv(c_in, c_out, 1, rngs=rngs) if down and c_in != c_out else None

    def __call__(self, x: Array) -> Array:
        branch = gelu(self.conv1_1x1(self.pre_norm(x)))
        if self.up and self.shortcut:
            branch, x = self.up(branch), self.shortcut(x)
        if self.down:
            x = nnx.avg_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)], count_include_pad=False)
        branch = self.conv3_1x1(gelu(self.conv2_kxk(branch)))
        return (self.expand(x) if self.expand else x) + branch


class GeGLU(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.norm = layer_norm(width, rngs=rngs)
        self.w0, self.w1 = (nnx.Linear(width, 2 * width, rngs=rngs) for _ in range(2))
        self.w2 = nnx.Linear(2 * width, width, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = self.norm(x)
        return self.w2(nnx.gelu(self.w0(x), approximate=True) * self.w1(x))


class Mlp(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.fc1 = nnx.Linear(width, 4 * width, rngs=rngs)
        self.fc2 = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return self.fc2(gelu(self.fc1(x)))


class Attention(nnx.Module):
    def __init__(self, width: int, heads: int, causal: bool, rngs: nnx.Rngs) -> None:
        self.heads, self.causal = heads, causal
        self.qkv = nnx.Linear(width, 3 * width, rngs=rngs)
        self.proj = nnx.Linear(width, width, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return self.proj(self_attend(self.qkv(x), self.heads, self.causal))


class Block(nnx.Module):
    """Applies a pre-norm transformer block.

    ViTamin's has a GeGLU, the text tower's is `causal`, and DINOv2's has `gains` (LayerScale).
    """

    def __init__(
        self,
        width: int,
        heads: int,
        mlp: type[GeGLU | Mlp],
        rngs: nnx.Rngs,
        eps: float = 1e-6,
        causal: bool = False,
        gains: bool = False,
    ) -> None:
        self.norm1, self.norm2 = (layer_norm(width, eps, rngs=rngs) for _ in range(2))
        self.attn, self.mlp = Attention(width, heads, causal, rngs), mlp(width, rngs)
        self.gamma1 = nnx.Param(jnp.ones(width)) if gains else None
        self.gamma2 = nnx.Param(jnp.ones(width)) if gains else None

    def __call__(self, x: Array, paths: Array | None = None) -> Array:
        """Adds both branches to `x`, scaled by each example's stochastic depth factors `paths`."""
        factors = (self.gamma1, self.gamma2) if paths is None else paths.T[..., None, None]
        x = x + _scaled(self.attn(self.norm1(x)), factors[0])
        return x + _scaled(self.mlp(self.norm2(x)), factors[1])


def _scaled(branch: Array, factor: Array | nnx.Param[Array] | None) -> Array:
    return branch if factor is None else branch * factor[...]
