"""Lowers sums, extremes, moments and norms, and their cumulative forms."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from twinstep_bridge.operators.operands import (
    Dims,
    Out,
    aten,
    axes_of,
    axis_of,
    operand,
    working_type,
)
from twinstep_bridge.registry import register


def _reduction(reduce: Callable[..., Array]) -> Callable[..., Array]:
    def lowering(x: Array, dims: Dims = None, keep: bool = False, *, out: Out) -> Array:
        return reduce(operand(x, out.dtype), axes_of(x, dims)).reshape(out.shape)

    return lowering


register(aten.sum)(_reduction(jnp.sum))
register(aten.mean)(_reduction(jnp.mean))
register(aten.prod)(_reduction(jnp.prod))
register(aten.amax, aten.max.default)(_reduction(jnp.max))
register(aten.amin, aten.min.default)(_reduction(jnp.min))
register(aten.logsumexp)(_reduction(jax.nn.logsumexp))


def _quantifier(reduce: Callable[..., Array]) -> Callable[..., Array]:
    def lowering(x: Array, dims: Dims = None, keep: bool = False, *, out: Out) -> Array:
        # Unlike the other reductions, these take an empty list at its word.
        return reduce(x != 0, () if dims in ([], ()) else axes_of(x, dims)).reshape(out.shape)

    return lowering


register(aten.any)(_quantifier(jnp.any))
register(aten.all)(_quantifier(jnp.all))


def _position(find: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, dim, keep, out: find(jnp.atleast_1d(x), dim).reshape(out.shape)


def _extreme(reduce: Callable[..., Array], find: Callable[..., Array]) -> Callable[..., Any]:
    return lambda x, dim, keep, out: [
        each(jnp.atleast_1d(x), dim).reshape(out[0].shape) for each in (reduce, find)
    ]


register(aten.argmax)(_position(jnp.argmax))
register(aten.argmin)(_position(jnp.argmin))
register(aten.max.dim)(_extreme(jnp.max, jnp.argmax))
register(aten.min.dim)(_extreme(jnp.min, jnp.argmin))


@register(aten.var_mean.correction)
def variance_and_mean(
    x: Array, dims: Dims, *, correction: float | None, keepdim: bool
) -> tuple[Array, Array]:
    x, axes = operand(x, x.dtype), axes_of(x, dims)
    mean = x.mean(axes, keepdims=True)
    count = math.prod(x.shape[each] for each in axes)
    squares = ((x - mean) * (x - mean).conj()).real.sum(axes, keepdims=keepdim)
    freedom = max(count - (1 if correction is None else correction), 0)
    return squares / freedom, mean.reshape(squares.shape)


@register(aten.var.correction)
def variance(x: Array, dims: Dims, *, correction: float | None, keepdim: bool) -> Array:
    return variance_and_mean(x, dims, correction=correction, keepdim=keepdim)[0]


@register(aten.std.correction)
def deviation(x: Array, dims: Dims, *, correction: float | None, keepdim: bool) -> Array:
    return jnp.sqrt(variance(x, dims, correction=correction, keepdim=keepdim))


@register(aten.std_mean.correction)
def deviation_and_mean(
    x: Array, dims: Dims, *, correction: float | None, keepdim: bool
) -> tuple[Array, Array]:
    squared, mean = variance_and_mean(x, dims, correction=correction, keepdim=keepdim)
    return jnp.sqrt(squared), mean


@register(aten.linalg_vector_norm)
def vector_norm(x: Array, order: Any, dims: Dims, keep: bool, *, out: Out) -> Array:
    sizes, axes = abs(operand(x, x.dtype)).astype(working_type(out.dtype)), axes_of(x, dims)
    return jnp.linalg.vector_norm(sizes, axis=axes, ord=order).reshape(out.shape)


def _cumulative(scan: Callable[..., Array]) -> Callable[..., Array]:
    def lowering(x: Array, dim: int, *, out: Out) -> Array:
        return scan(jnp.atleast_1d(operand(x, out.dtype)), axis_of(x, dim)).reshape(out.shape)

    return lowering


register(aten.cumsum)(_cumulative(jnp.cumsum))
register(aten.cumprod)(_cumulative(jnp.cumprod))
register(aten.logcumsumexp)(_cumulative(lax.cumlogsumexp))


def _running_extreme(beats: Callable[[Array, Array], Array]) -> Callable[..., Any]:
    def better(earlier: list[Array], later: list[Array]) -> list[Array]:
        wins = beats(later[0], earlier[0]) | jnp.isnan(later[0])
        return [jnp.where(wins, *pair) for pair in zip(later, earlier, strict=True)]

    def lowering(x: Array, dim: int) -> list[Array]:
        values, axis = jnp.atleast_1d(x), axis_of(x, dim)
        positions = lax.broadcasted_iota(jnp.int32, values.shape, axis)
        found = lax.associative_scan(better, [values, positions], axis=axis)
        return [each.reshape(x.shape) for each in found]

    return lowering


register(aten.cummax)(_running_extreme(jnp.greater_equal))
register(aten.cummin)(_running_extreme(jnp.less_equal))
