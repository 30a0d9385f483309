"""Defines the transformer's block in Flax NNX.

Attention heads are laid out as (batch, token, head, channel).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax import Array

from twinstep_jax.attention import attend, attend_block_causal
from twinstep_zoo.infinity.settings import EPS, Settings
from twinstep_zoo.layers.flax_ops import layer_norm, unit

Cache = tuple[Array, Array]
"""Holds the rotated keys and the values of earlier scales."""


class Condition(NamedTuple):
    pooled: Array
    context: Array
    text_lengths: Array
    """Counts the context's tokens that are not padding."""
    modulation: Array


def modulated(x: Array, scale: Array, shift: Array) -> Array:
    centred = x - x.mean(-1, keepdims=True)
    normal = centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + EPS)
    return normal * (1 + scale) + shift


def rotated(x: Array, rotation: Array) -> Array:
    (cos, sin), (u, v) = rotation, rearrange(x, "b n h (d two) -> two b n h d", two=2)
    return jnp.stack([u * cos - v * sin, u * sin + v * cos], -1).reshape(x.shape)


class SelfAttention(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.mat_qkv = nnx.Linear(width, 3 * width, use_bias=False, rngs=rngs)
        self.proj = nnx.Linear(width, width, rngs=rngs)
        self.q_bias, self.v_bias = (nnx.Param(jnp.zeros(width)) for _ in range(2))
        self.scale_mul_1H11 = nnx.Param(jnp.zeros((1, heads, 1, 1)))

    def __call__(
        self, x: Array, rotation: Array, lengths: Sequence[int] | None, cache: Cache | None
    ) -> tuple[Array, Cache]:
        q, k, v = jnp.split(self.mat_qkv(x), 3, -1)
        q, k, v = q + self.q_bias[...], k.astype(jnp.float32), _biased(v, self.v_bias[...])
        q, k, v = (_split(each, self.heads) for each in (q, k, v))
        sharpness = jnp.exp(jnp.minimum(self.scale_mul_1H11[...], math.log(100))).reshape(-1, 1)
        q, k = rotated(unit(q) * sharpness, rotation), rotated(unit(k), rotation)
        if cache:
            k, v = jnp.concatenate([cache[0], k], 1), jnp.concatenate([cache[1], v], 1)
        if lengths is None:
            mixed = attend(q, k, v, scale=1.0)
        else:
            mixed = attend_block_causal(q, k, v, lengths, scale=1.0)
        return self.proj(_joined(mixed)), (k, v)


class TextAttention(nnx.Module):
    """Attends to text, for the pooling and the cross-attention, which supply their own queries."""

    def __init__(self, width: int, text_width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.mat_kv = nnx.Linear(text_width, 2 * width, use_bias=False, rngs=rngs)
        self.v_bias, self.proj = nnx.Param(jnp.zeros(width)), nnx.Linear(width, width, rngs=rngs)

    def read(self, q: Array, text: Array, text_lengths: Array) -> Array:
        k, v = jnp.split(self.mat_kv(text), 2, -1)
        k, v = _split(k, self.heads), _split(_biased(v, self.v_bias[...]), self.heads)
        return self.proj(_joined(attend(q, k, v, key_lengths=text_lengths)))


class CrossAttention(TextAttention):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        super().__init__(width, width, heads, rngs)
        self.mat_q = nnx.Linear(width, width, rngs=rngs)

    def __call__(self, x: Array, text: Array, text_lengths: Array) -> Array:
        return self.read(_split(self.mat_q(x), self.heads), text, text_lengths)


class Pooling(TextAttention):
    def __init__(self, width: int, text_width: int, heads: int, rngs: nnx.Rngs) -> None:
        super().__init__(width, text_width, heads, rngs)
        self.mat_q = nnx.Param(jnp.zeros((1, heads, width // heads)))

    def __call__(self, text: Array, text_lengths: Array) -> Array:
        return self.read(self.mat_q[...][None].repeat(len(text), 0), text, text_lengths)[:, 0]


class FeedForward(nnx.Module):
    def __init__(self, width: int, hidden: int, rngs: nnx.Rngs) -> None:
        self.fc1 = nnx.Linear(width, hidden, rngs=rngs)
        self.fc2 = nnx.Linear(hidden, width, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return self.fc2(nnx.gelu(self.fc1(x), approximate=True))


class Block(nnx.Module):
    def __init__(self, model: Settings, rngs: nnx.Rngs) -> None:
        self.ada_gss = nnx.Param(jnp.zeros((1, 1, 6, model.width)))
        self.sa = SelfAttention(model.width, model.heads, rngs)
        self.ca_norm = layer_norm(model.width, EPS, rngs=rngs)
        self.ca = CrossAttention(model.width, model.heads, rngs)
        self.ffn = FeedForward(model.width, model.hidden, rngs)

    def __call__(
        self,
        x: Array,
        condition: Condition,
        rotation: Array,
        lengths: Sequence[int] | None = None,
        paths: Array | None = None,
        cache: Cache | None = None,
    ) -> tuple[Array, Cache]:
        """Returns the new residual stream, and the cache extended by these tokens.

        `lengths` counts the tokens of each scale, and is None if `x` holds a single scale.
        `paths` is (batch, 2), and holds the drop-path factors of the two gated branches.
        """
        modulation = jnp.unstack(condition.modulation + self.ada_gss[...], axis=2)
        gate1, gate2, scale1, scale2, shift1, shift2 = modulation
        if paths is not None:
            gate1, gate2 = gate1 * paths[:, 0, None, None], gate2 * paths[:, 1, None, None]
        mixed, seen = self.sa(modulated(x, scale1, shift1), rotation, lengths, cache)
        x = x + gate1 * mixed
        x = x + self.ca(self.ca_norm(x), condition.context, condition.text_lengths)
        return x + gate2 * self.ffn(modulated(x, scale2, shift2)), seen


def _split(x: Array, heads: int) -> Array:
    return rearrange(x, "b n (h d) -> b n h d", h=heads)


def _joined(x: Array) -> Array:
    return rearrange(x, "b n h d -> b n (h d)")


def _biased(values: Array, bias: Array) -> Array:
    """Adds the bias in the values' dtype, so that attention is not promoted to float32."""
    return values + bias.astype(values.dtype)
