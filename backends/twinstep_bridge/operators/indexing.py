"""Lowers reading and writing at positions that tensors give.

torch raises for a position that is out of range, and JAX would clamp it, so each is checked.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from twinstep_bridge.checks import require
from twinstep_bridge.operators.operands import Out, along, aten, axis_of, cast, is_inexact, operand
from twinstep_bridge.registry import register

Indices = Sequence[Array | None]
Place = tuple[Any, ...]


def _checked(index: Array, size: int, wraps: bool = False) -> Array:
    index = index.astype(jnp.int32)
    require((index >= (-size if wraps else 0)) & (index < size))
    return index


def _is_mask(index: Array | None) -> bool:
    return index is not None and index.dtype in (jnp.bool_, jnp.uint8)


def _subscript(x: Array, indices: Indices) -> Place:
    if any(map(_is_mask, indices)):
        raise NotImplementedError("a mask among other indices")
    return tuple(
        slice(None) if each is None else _checked(each, size, wraps=True)
        for each, size in zip(indices, x.shape, strict=False)
    )


register(aten.index.Tensor, aten._unsafe_index.Tensor)(lambda x, indices: x[_subscript(x, indices)])


@register(aten.index_put, aten._unsafe_index_put)
def index_put(x: Array, indices: Indices, values: Array, accumulate: bool) -> Array:
    values = cast(values, x.dtype)
    given: list[Any] = [(dim, each) for dim, each in enumerate(indices) if each is not None]
    if len(given) == 1 and _is_mask(given[0][1]):
        dim, mask = given[0]
        return _put_under_mask(x, dim, mask, values, accumulate)
    place = _subscript(x, indices)
    return _combined(x, place, values, "sum") if accumulate else x.at[place].set(values)


def _put_under_mask(x: Array, dim: int, mask: Array, values: Array, accumulate: bool) -> Array:
    """Treats the mask's dimensions as one, along which the chosen elements take the values."""
    rows = x.reshape(*x.shape[:dim], mask.size, *x.shape[dim + mask.ndim :])
    values = values.reshape(((1,) * rows.ndim + values.shape)[-rows.ndim :])
    chosen = mask.ravel() != 0
    if values.shape[dim] != 1:
        require(chosen.sum() == values.shape[dim])
        if not values.shape[dim]:
            return x
        values = jnp.take(values, chosen.cumsum() - 1, dim, mode="clip")
    chosen = lax.broadcast_in_dim(chosen, rows.shape, [dim])
    return jnp.where(chosen, rows + values if accumulate else values, rows).reshape(x.shape)


@register(aten.masked_scatter)
def masked_scatter(x: Array, mask: Array, source: Array, *, out: Out) -> Array:
    mask = jnp.broadcast_to(mask, out.shape)
    require(mask.sum() <= source.size)
    if not source.size:
        return jnp.broadcast_to(x, out.shape)
    return jnp.where(mask, source.ravel()[mask.cumsum() - 1].reshape(out.shape), x)


@register(aten.masked_scatter_backward)
def masked_scatter_backward(slope: Array, mask: Array, _: Any, *, out: Out) -> Array:
    mask = jnp.broadcast_to(mask, slope.shape).ravel()
    targets = jnp.where(mask, mask.cumsum() - 1, out.size)
    found = jnp.zeros(out.size, out.dtype).at[targets].set(slope.ravel(), mode="drop")
    return found.reshape(out.shape)


def _combined(x: Array, place: Place, values: Any, how: str, include_self: bool = True) -> Array:
    """Reduces the values that go to each position."""
    if x.dtype == bool:
        return _combined(x.astype(jnp.int32), place, values, how, include_self) != 0
    x, values = operand(x, x.dtype), operand(values, x.dtype)
    if not include_self:
        limits: Any = (-jnp.inf, jnp.inf) if is_inexact(x.dtype) else _limits(x.dtype)
        x = x.at[place].set({"prod": 1, "amax": limits[0], "amin": limits[1]}.get(how, 0))
    at = x.at[place]
    if how != "mean":
        updates: Any = {"sum": at.add, "prod": at.multiply, "amax": at.max, "amin": at.min}
        return updates[how](values)
    counts = jnp.full(x.shape, int(include_self)).at[place].add(1).clip(min=1)
    return at.add(values) / counts if is_inexact(x.dtype) else at.add(values) // counts


def _limits(dtype: Any) -> tuple[int, int]:
    return jnp.iinfo(dtype).min, jnp.iinfo(dtype).max


def _corner(x: Array, shape: Sequence[int]) -> Array:
    return x[tuple(map(slice, shape))]


@register(aten.gather)
def gather(x: Array, dim: int, index: Array, *, sparse_grad: bool, out: Out) -> Array:
    if not index.size:
        return jnp.zeros(out.shape, out.dtype)
    x, index = jnp.atleast_1d(x, index)
    shape = list(index.shape)
    shape[dim] = x.shape[dim]
    index = _checked(index, x.shape[dim])
    return jnp.take_along_axis(_corner(x, shape), index, dim, mode="clip").reshape(out.shape)


@register(aten.scatter_reduce.two)
def scatter_reduce(
    x: Array, dim: int, index: Array, source: Any, how: str | None, *, include_self: bool = True
) -> Array:
    if not index.size:
        return x
    target, index = jnp.atleast_1d(x, index)
    place = list(jnp.indices(index.shape, sparse=True))
    place[dim] = _checked(index, target.shape[dim])
    source = _corner(cast(source, x.dtype), index.shape[: jnp.ndim(source)])
    if how is None:
        return target.at[*place].set(source).reshape(x.shape)
    return _combined(target, tuple(place), source, how, include_self).reshape(x.shape)


@register(aten.scatter)
def scatter(x: Array, dim: int, index: Array, source: Any, *, reduce: str | None = None) -> Array:
    how = {None: None, "add": "sum", "multiply": "prod"}[reduce]
    return scatter_reduce(x, dim, index, source, how)


register(aten.scatter_add)(
    lambda x, dim, index, source: scatter(x, dim, index, source, reduce="add")
)


def _slices(x: Array, dim: int, index: Array, wraps: bool = False) -> tuple[Array, Place]:
    x = jnp.atleast_1d(x)
    return x, along(x, dim, _checked(index.ravel(), x.shape[axis_of(x, dim)], wraps))


@register(aten.index_select)
def index_select(x: Array, dim: int, index: Array, *, out: Out) -> Array:
    x, place = _slices(x, dim, index)
    return x[place].reshape(out.shape)


@register(aten.index_reduce)
def index_reduce(
    x: Array, dim: int, index: Array, source: Array, how: str, *, include_self: bool = True
) -> Array:
    return _combined(*_slices(x, dim, index), source, how, include_self).reshape(x.shape)


@register(aten.index_add)
def index_add(x: Array, dim: int, index: Array, source: Array, *, alpha: Any) -> Array:
    return index_reduce(x, dim, index, source * cast(alpha, source.dtype), "sum")


@register(aten.index_copy)
def index_copy(x: Array, dim: int, index: Array, source: Any, wraps: bool = False) -> Array:
    target, place = _slices(x, dim, index, wraps)
    return target.at[place].set(cast(source, x.dtype)).reshape(x.shape)


register(aten.index_fill)(lambda x, dim, index, value: index_copy(x, dim, index, value, True))


register(aten.take)(lambda x, index: x.ravel()[_checked(index, x.size, wraps=True)])


@register(aten.put)
def put(x: Array, index: Array, source: Array, accumulate: bool) -> Array:
    return index_put(x.ravel(), [index.ravel()], source.ravel(), accumulate).reshape(x.shape)


@register(aten.repeat_interleave.Tensor)
def repeated_positions(counts: Array, *, output_size: int) -> Array:
    require((counts >= 0) & (counts.sum() == output_size))
    return jnp.repeat(jnp.arange(counts.size), counts, total_repeat_length=output_size)
