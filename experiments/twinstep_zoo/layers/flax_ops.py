"""Defines small operations in Flax NNX. `torch_ops` has their counterparts, in the same order."""

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax import Array

from twinstep_jax import attention
from twinstep_jax.norms import GroupNorm


def attend(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Array:
    """Attends under any `mask` of shape (batch, head, query, key), true where a key is visible.

    Such a mask takes memory for every pair of tokens, which the backend's own `attend` avoids.
    """
    if mask is None:
        return attention.attend(q, k, v, causal=causal, scale=scale)
    q, k = q.astype(v.dtype), k.astype(v.dtype)
    return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=causal, scale=scale)


def self_attend(qkv: Array, heads: int, causal: bool = False) -> Array:
    """Applies self-attention to a fused projection of shape (batch, token, 3·width).

    The result has the heads concatenated, as (batch, token, width).
    """
    q, k, v = rearrange(qkv, "b n (three h d) -> three b n h d", three=3, h=heads)
    return rearrange(attend(q, k, v, causal=causal), "b n h d -> b n (h d)")


def unit(x: Array, axis: int = -1) -> Array:
    """Scales vectors to an L2 norm of 1."""
    # Clamp before taking the square root, whose gradient at zero is infinite.
    return x * jax.lax.rsqrt(jnp.maximum(jnp.square(x).sum(axis, keepdims=True), 1e-24))


def signed(image: Array) -> Array:
    """Converts bytes to floats in [−1, 1]. Floats are taken to be in that range already."""
    return image if jnp.issubdtype(image.dtype, jnp.floating) else image / 127.5 - 1


def conv(
    c_in: int, c_out: int, size: int = 3, stride: int = 1, groups: int = 1, *, rngs: nnx.Rngs
) -> nnx.Conv:
    return nnx.Conv(
        c_in, c_out, (size, size), stride, padding=size // 2, feature_group_count=groups, rngs=rngs
    )


def layer_norm(width: int, eps: float = 1e-6, *, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(width, epsilon=eps, use_fast_variance=False, rngs=rngs)


def group_norm(channels: int, groups: int, eps: float, *, rngs: nnx.Rngs) -> nnx.GroupNorm:
    return GroupNorm(channels, groups, eps, rngs)


def float32(*modules: nnx.Module) -> None:
    """Makes these modules' linear and conv layers use float32, whatever `backend.precision` is."""
    for module in modules:
        for _, layer in nnx.iter_modules(module):
            if isinstance(layer, nnx.Linear | nnx.Conv):
                layer.dtype = jnp.float32
