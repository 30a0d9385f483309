"""Lowers embeddings. An index out of range gives NaN, since a compiled step cannot raise."""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from twinstep_bridge.operators.widening import in_float32
from twinstep_bridge.registry import register

aten = torch.ops.aten


@register(aten.embedding.default)
def _embedding(table: Array, indices: Array, *_: Any) -> Array:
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
