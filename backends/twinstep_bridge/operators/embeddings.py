"""Lowers embeddings. An index out of range gives NaN, since a compiled step cannot raise."""

from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array

from twinstep_bridge.checks import require
from twinstep_bridge.operators.widening import in_float32
from twinstep_bridge.registry import register

aten = torch.ops.aten
_MEAN, _MAX = 1, 2
_OR_ZERO: dict[str, Any] = {"mode": "fill", "fill_value": 0}


@register(aten.embedding.default)
def _embedding(table: Array, indices: Array, *_: Any) -> Array:
    require((indices >= 0) & (indices < len(table)))
    return table.at[indices].get(mode="fill", wrap_negative_indices=False)


@register(aten.embedding_dense_backward.default)
@in_float32
def _embedding_backward(
    slope: Array, indices: Array, rows: int, padding: int, by_frequency: bool
) -> Array:
    if by_frequency:
        slope /= jnp.zeros(rows).at[indices].add(1)[indices][..., None]
    kept = jnp.where(indices == padding, rows, indices)
    table = jnp.zeros((rows, slope.shape[-1]), slope.dtype)
    return table.at[kept].add(slope, mode="drop", wrap_negative_indices=False)


@register(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
@in_float32
def _bags(table: Array, indices: Array, offsets: Array, *settings: Any, out: Any) -> list[Array]:
    """Also returns each index's bag, each bag's size, and the rows that its maxima came from."""
    _, mode, _, shares, _, padding = settings
    count, rows = out[0].shape[0], _embedding(table, indices)
    bags = _bag_of(indices, offsets, padding, count)
    sizes = jax.ops.segment_sum(jnp.ones_like(bags), bags, count)
    if mode == _MAX:
        highest = jax.ops.segment_max(rows, bags, count)
        places = jnp.where(rows == highest[bags], jnp.arange(len(rows))[:, None], len(rows))
        winners = indices[jax.ops.segment_min(places, bags, count)]
        result = jnp.where(sizes[:, None] > 0, highest, 0)
    else:
        sums = jax.ops.segment_sum(rows if shares is None else rows * shares[:, None], bags, count)
        result = sums / sizes[:, None].clip(1) if mode == _MEAN else sums
    # The backward pass finds the bags again, since torch gives the others shapes of its own.
    blanks = [jnp.zeros(each.shape, each.dtype) for each in out[1:]]
    return [result, *blanks[:2], winners if mode == _MAX else blanks[2]]


@register(aten._embedding_bag_backward.default)
@in_float32
def _bags_backward(slope: Array, indices: Array, offsets: Array, *settings: Any) -> Array:
    *_, winners, rows, by_frequency, mode, sparse, shares, padding = settings
    if sparse or by_frequency:
        raise NotImplementedError("sparse=True" if sparse else "scale_grad_by_freq=True")
    bags = _bag_of(indices, offsets, padding, len(slope))
    sizes = jax.ops.segment_sum(jnp.ones_like(bags), bags, len(slope))[:, None]
    if mode == _MAX:
        table = jnp.zeros((rows, slope.shape[1]), slope.dtype)
        return table.at[winners, jnp.arange(slope.shape[1])].add(jnp.where(sizes > 0, slope, 0))
    slopes = (slope / sizes.clip(1) if mode == _MEAN else slope).at[bags].get(**_OR_ZERO)
    slopes = slopes if shares is None else slopes * shares[:, None]
    return _embedding_backward(slopes, indices, rows, padding, False)


@register(aten._embedding_bag_per_sample_weights_backward.default)
@in_float32
def _shares_backward(slope: Array, table: Array, indices: Array, offsets: Array, *rest: Any) -> Any:
    bags = _bag_of(indices, offsets, rest[-1], len(slope))
    return (slope.at[bags].get(**_OR_ZERO) * _embedding(table, indices)).sum(1)


def _bag_of(indices: Array, offsets: Array, padding: int, count: int) -> Array:
    """Returns each index's bag. Padding is in none, and gets `count`."""
    bags = jnp.searchsorted(offsets[:count], jnp.arange(len(indices)), side="right") - 1
    return jnp.where((indices == padding) & (padding >= 0), count, bags)
