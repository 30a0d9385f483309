"""Lowers sorting, ranks and searches. NaN is the largest value, and ties keep their order."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from twinstep_bridge.operators.operands import Out, aten, axis_of, is_inexact
from twinstep_bridge.registry import register


def _picked(x: Array, positions: Array, dim: int, out: Out) -> list[Array]:
    values = jnp.take_along_axis(jnp.atleast_1d(x), positions, dim)
    return [values.reshape(out.shape), positions.reshape(out.shape)]


def _order(x: Array, dim: int, descending: bool = False) -> Array:
    return jnp.argsort(jnp.atleast_1d(x), dim, descending=descending)


@register(aten.sort.default, aten.sort.stable)
def sort(x: Array, dim: int, descending: bool, *, stable: Any = True, out: Any) -> list[Array]:
    return _picked(x, _order(x, dim, descending), dim, out[0])


@register(aten.topk)
def top(x: Array, count: int, dim: int, largest: bool, _: bool, *, out: Any) -> list[Array]:
    keys = jnp.atleast_1d(x)
    if is_inexact(x.dtype):
        keys = jnp.where(jnp.isnan(keys), jnp.nan, keys)  # XLA orders a NaN by its sign.
    if not largest:
        keys = -keys if is_inexact(x.dtype) else ~keys
    return _picked(x, lax.top_k(keys, count, axis=axis_of(x, dim))[1], dim, out[0])


@register(aten.kthvalue)
def kth_value(x: Array, rank: int, dim: int, keep: bool, *, out: Any) -> list[Array]:
    return _picked(x, lax.index_in_dim(_order(x, dim), rank - 1, dim), dim, out[0])


@register(aten.median.dim)
def median(x: Array, dim: int, keep: bool, *, out: Any) -> list[Array]:
    """Takes the lower of two middle values, or the first NaN."""
    order, missing = _order(x, dim), jnp.isnan(jnp.atleast_1d(x))
    middle = lax.index_in_dim(order, (order.shape[dim] - 1) // 2, dim)
    first_missing = missing.argmax(dim, keepdims=True)
    positions = jnp.where(missing.any(dim, keepdims=True), first_missing, middle)
    return _picked(x, positions, dim, out[0])


@register(aten.median.default)
def overall_median(x: Array, *, out: Out) -> Any:
    return median(x.ravel(), 0, False, out=[out])[0] if x.size else jnp.nan


@register(aten.searchsorted)
def search(
    edges: Array, x: Any, *, out_int32: bool, right: bool, side: str | None, sorter: Array | None
) -> Array:
    edges = edges if sorter is None else jnp.take_along_axis(edges, sorter, -1)

    def find(edges: Array, x: Any) -> Array:
        return jnp.searchsorted(edges, x, side or ("right" if right else "left"))

    if edges.ndim == 1:
        return find(edges, x)
    return jnp.vectorize(find, signature="(m),(n)->(n)")(edges, x)


@register(aten.bucketize)
def bucketize(x: Any, edges: Array, *, out_int32: bool, right: bool) -> Array:
    return search(edges, x, out_int32=out_int32, right=right, side=None, sorter=None)
