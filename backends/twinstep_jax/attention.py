"""Provides attention whose memory grows linearly, under the same names as in `twinstep_lightning`.

Queries, keys and values are (batch, token, head, channel), and are multiplied in the values' dtype.
An NVIDIA GPU runs cuDNN's fused kernel where that applies. Otherwise long sequences are taken a
block of queries at a time, and the backward pass recomputes each block's scores.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from twinstep.contracts.attention import check_lengths, split_groups
from twinstep_jax import blockwise, cudnn

__all__ = ["attend", "attend_block_causal"]


def attend(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    key_lengths: Array | None = None,
    segments: Array | None = None,
    scale: float | None = None,
    dropout: nnx.Dropout | None = None,
) -> Array:
    """Applies dot-product attention. A query that may attend to no key gets zeros.

    With `causal`, a token attends to itself and to earlier tokens. `key_lengths` is (batch,), and
    counts the keys before each example's padding. `segments` is (batch, token), and a token attends
    only to those with the same value. `scale` multiplies the scores, and is 1 / √channels by
    default. `dropout` is applied to the weights, with one mask for all examples and heads.
    """
    if causal or segments is not None:
        check_lengths(q.shape[1], k.shape[1], "causal=True" if causal else "segments")
    q, k = q.astype(v.dtype), k.astype(v.dtype)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    noise = _noise(dropout)

    def anywhere(q: Array, k: Array, v: Array) -> Array:
        ends = jnp.arange(1, q.shape[1] + 1)[None] if causal else None
        if key_lengths is not None:
            ends = jnp.minimum(key_lengths[:, None], k.shape[1] if ends is None else ends)
        return blockwise.attend(q * scale, k, v, blockwise.Mask(ends, segments, segments), noise)

    def fused(q: Array, k: Array, v: Array) -> Array:
        return cudnn.attend(q, k, v, causal, key_lengths, scale)

    if segments is None and noise is None and cudnn.supports(q, k, v):
        return jax.lax.platform_dependent(q, k, v, cuda=fused, default=anywhere)
    return anywhere(q, k, v)


def attend_block_causal(
    q: Array, k: Array, v: Array, lengths: Sequence[int], *, scale: float | None = None
) -> Array:
    """Applies attention in which a token attends to its own group and to all earlier groups.

    `lengths` counts the tokens of each group, in order. `scale` is as in `attend`.
    """
    first, spans = split_groups(lengths, q.shape[1], k.shape[1])
    q, k = q.astype(v.dtype), k.astype(v.dtype)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    parts = [attend(q[:, s], k[:, : s.stop], v[:, : s.stop], scale=scale) for s in spans]
    if end := sum(first):
        mask = blockwise.Mask(jnp.asarray(np.cumsum(first).repeat(first))[None])
        parts.insert(0, blockwise.attend(q[:, :end] * scale, k[:, :end], v[:, :end], mask))
    return jnp.concatenate(parts, 1)


def _noise(dropout: nnx.Dropout | None) -> blockwise.Noise | None:
    if dropout is None or dropout.deterministic or not dropout.rate:
        return None
    return blockwise.Noise(dropout.rngs(), dropout.rate)
