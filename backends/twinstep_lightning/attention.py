"""Provides attention whose memory grows linearly, under the same names as in `twinstep_jax`.

Queries, keys and values are (batch, token, head, channel), and are multiplied in the values' dtype,
or in autocast's. torch's fused kernels do the work. Where they would need a queries × keys mask,
long sequences are taken a block of queries at a time, and the backward pass recomputes each block.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from twinstep.contracts.attention import check_lengths, is_short, split_groups

__all__ = ["attend", "attend_block_causal"]

_BLOCK = 256


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    key_lengths: Tensor | None = None,
    segments: Tensor | None = None,
    scale: float | None = None,
    dropout: nn.Dropout | None = None,
) -> Tensor:
    """Applies dot-product attention. A query that may attend to no key gets zeros.

    With `causal`, a token attends to itself and to earlier tokens. `key_lengths` is (batch,), and
    counts the keys before each example's padding. `segments` is (batch, token), and a token attends
    only to those with the same value. `scale` multiplies the scores, and is 1 / √channels by
    default. `dropout` is applied to the weights, with one mask for all examples and heads.
    """
    queries, keys = q.shape[1], k.shape[1]
    if causal or segments is not None:
        check_lengths(queries, keys, "causal=True" if causal else "segments")
    q, k, v = _heads_first(q, k, v)
    rate = dropout.p if dropout is not None and dropout.training else 0.0
    unmasked = key_lengths is None and segments is None
    if unmasked and not rate and _has_kernel(q, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale).transpose(
            1, 2
        )

    def block(rows: Tensor, k: Tensor, v: Tensor, start: int) -> Tensor:
        mask = _mask(slice(start, start + rows.shape[2]), k, causal, key_lengths, segments)
        k, v = k.to(rows.dtype), v.to(rows.dtype)
        if rate:
            return _with_dropout(rows, k, v, mask, scale, rate)
        return F.scaled_dot_product_attention(rows, k, v, mask, scale=scale)

    one_row_of_mask = not causal and segments is None
    if is_short(queries, keys) or (one_row_of_mask and not rate and _has_kernel(q, v)):
        return block(q, k, v, 0).transpose(1, 2)
    k, v = k.float(), v.float()  # A sum over many blocks' gradients would lose terms in 16 bits.
    blocks = [
        checkpoint(block, rows, k, v, n * _BLOCK, use_reentrant=False).transpose(1, 2)
        for n, rows in enumerate(q.split(_BLOCK, 2))
    ]
    return torch.cat(blocks, 1)


def attend_block_causal(
    q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], *, scale: float | None = None
) -> Tensor:
    """Applies attention in which a token attends to its own group and to all earlier groups.

    `lengths` counts the tokens of each group, in order. `scale` is as in `attend`.
    """
    first, spans = split_groups(lengths, q.shape[1], k.shape[1])
    q, k = q.to(v.dtype), k.to(v.dtype)
    parts = [attend(q[:, s], k[:, : s.stop], v[:, : s.stop], scale=scale) for s in spans]
    if end := sum(first):
        groups = torch.cat([torch.full((n,), at, device=q.device) for at, n in enumerate(first)])
        q, k, v = _heads_first(q[:, :end], k[:, :end], v[:, :end])
        mixed = F.scaled_dot_product_attention(q, k, v, groups[:, None] >= groups, scale=scale)
        parts.insert(0, mixed.transpose(1, 2))
    return torch.cat(parts, 1) if spans else parts[0]


def _heads_first(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    return [each.to(v.dtype).transpose(1, 2) for each in (q, k, v)]


def _has_kernel(q: Tensor, v: Tensor) -> bool:
    """Says whether torch has a fused kernel for these heads. Without one, it stores all scores."""
    return q.shape[3] == v.shape[3] and (q.is_cpu or q.shape[3] % 8 == 0)


def _mask(
    rows: slice, k: Tensor, causal: bool, key_lengths: Tensor | None, segments: Tensor | None
) -> Tensor | None:
    """Returns where the queries `rows` may attend, to broadcast to (batch, head, query, key)."""
    places, mask = torch.arange(k.shape[2], device=k.device), None
    if causal:
        mask = places <= places[rows, None]
    if key_lengths is not None:
        real = places < key_lengths[:, None, None, None]
        mask = real if mask is None else mask & real
    if segments is not None:
        same = segments[:, None, rows, None] == segments[:, None, None]
        mask = same if mask is None else mask & same
    return mask


def _with_dropout(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, rate: float
) -> Tensor:
    """Writes attention out, since no fused kernel shares a dropout mask among examples."""
    scores = (q * (q.shape[3] ** -0.5 if scale is None else scale) @ k.mT).float()
    if mask is None:
        weights = scores.softmax(-1)
    else:
        weights = scores.masked_fill(~mask, -1e30).softmax(-1) * mask
    return (weights * F.dropout(weights.new_ones(weights.shape[2:]), rate)).to(v.dtype) @ v
