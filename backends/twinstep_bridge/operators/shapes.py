"""Lowers views, the operators that write through them, and other rearrangements."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from torch import fx

from twinstep_bridge.operators.operands import Out, along, aten, axis_of, cast, recorded
from twinstep_bridge.registry import register

register(aten.view.default, aten._unsafe_view, aten.squeeze, aten.unsqueeze)(
    lambda x, *_, out: x.reshape(out.shape)
)
register(aten.expand)(lambda x, _, implicit, out: jnp.broadcast_to(x, out.shape))
register(aten.t)(lambda x: x.T)
register(aten.transpose.int)(lambda x, first, second: x.swapaxes(first, second) if x.ndim else x)
register(aten.permute)(lambda x, dims: x.transpose(dims))
register(aten.flip)(lambda x, dims: jnp.flip(x, dims) if x.ndim else x)
register(aten.repeat)(lambda x, counts: jnp.tile(x, counts))
register(aten.tril)(lambda x, offset: jnp.tril(x, offset))
register(aten.triu)(lambda x, offset: jnp.triu(x, offset))
register(aten.roll)(lambda x, shifts, dims: jnp.roll(x, shifts, dims or None) if x.ndim else x)


@register(aten.view.dtype)
def reinterpret(x: Array, dtype: Any, *, node: fx.Node) -> Array:
    before, after = recorded(node, 0).dtype, node.meta["val"].dtype
    if (before.itemsize, after.itemsize) != (x.dtype.itemsize, dtype.itemsize):
        raise NotImplementedError(f"the bits of {before} as {after}, while JAX has no 64-bit types")
    return x.view(dtype)


@register(aten.cat)
def concatenate(parts: Sequence[Array], dim: int, *, out: Out) -> Array:
    # torch skips an empty vector, whatever the other parts' shapes are.
    filled = [cast(each, out.dtype) for each in parts if each.size]
    return jnp.concatenate(filled, dim) if filled else jnp.zeros(out.shape, out.dtype)


register(aten.stack)(lambda parts, dim, out: jnp.stack([cast(e, out.dtype) for e in parts], dim))
register(aten.unbind.int)(lambda x, dim: jnp.unstack(x, axis=dim))


@register(aten.split.Tensor, aten.split_with_sizes, aten.unsafe_split.Tensor)
def split(x: Array, _: Any, dim: int, *, out: Sequence[Out]) -> Sequence[Array]:
    return lax.split(x, [each.shape[dim] for each in out], axis_of(x, dim))


def _range(x: Array, dim: int, start: int | None, end: int | None, step: int) -> range:
    return range(x.shape[dim])[start:end:step]


@register(aten.slice.Tensor, aten.slice_copy)
def sliced(x: Array, dim: int, *bounds: Any) -> Array:
    chosen = _range(x, dim, *bounds)
    start, stop = (chosen[0], chosen[-1] + 1) if chosen else (0, 0)
    return lax.slice_in_dim(x, start, stop, chosen.step if len(chosen) > 1 else 1, dim)


def _spread(part: Array, size: int, dim: int, chosen: range) -> Array:
    """Puts a slice in its place among zeros. XLA fuses padding, and not a scatter."""
    widths = [(0, 0, 0)] * part.ndim
    gap = chosen.step - 1 if len(chosen) > 1 else 0
    widths[dim] = (chosen[0], size - 1 - chosen[-1], gap) if chosen else (0, size, 0)
    return lax.pad(part, jnp.zeros((), part.dtype), widths)


@register(aten.slice_backward)
def slice_backward(slope: Array, shape: Sequence[int], dim: int, *bounds: Any) -> Array:
    return _spread(slope, shape[dim], dim, range(shape[dim])[slice(*bounds)])


@register(aten.slice_scatter)
def slice_scatter(x: Array, part: Array, dim: int, *bounds: Any) -> Array:
    chosen, size = _range(x, dim, *bounds), x.shape[dim]
    inside = _spread(jnp.ones(part.shape, bool), size, dim, chosen)
    return jnp.where(inside, _spread(cast(part, x.dtype), size, dim, chosen), x)


register(aten.select.int, aten.select_copy)(
    lambda x, dim, index: lax.index_in_dim(x, index, dim, keepdims=False)
)


@register(aten.select_backward)
def select_backward(slope: Array, shape: Sequence[int], dim: int, index: int) -> Array:
    return slice_backward(jnp.expand_dims(slope, dim), shape, dim, index, index + 1 or None, 1)


@register(aten.select_scatter)
def select_scatter(x: Array, part: Array, dim: int, index: int) -> Array:
    return slice_scatter(x, jnp.expand_dims(part, dim), dim, index, index + 1 or None, 1)


register(aten.diagonal.default)(lambda x, offset, rows, columns: x.diagonal(offset, rows, columns))


@register(aten.diagonal_scatter)
def diagonal_scatter(x: Array, part: Array, offset: int, rows: int, columns: int) -> Array:
    steps, matrices = np.arange(part.shape[-1]), jnp.moveaxis(x, (rows, columns), (-2, -1))
    place = ..., steps + max(-offset, 0), steps + max(offset, 0)
    return jnp.moveaxis(matrices.at[place].set(cast(part, x.dtype)), (-2, -1), (rows, columns))


register(aten.diagonal_backward)(
    lambda slope, shape, *place: diagonal_scatter(jnp.zeros(shape, slope.dtype), slope, *place)
)


def _windows(x: Array, dim: int, size: int, step: int) -> tuple[Any, ...]:
    starts = jnp.arange(0, x.shape[dim] - size + 1, step)
    return along(x, dim, starts[:, None] + jnp.arange(size))


@register(aten.unfold)
def unfold(x: Array, dim: int, size: int, step: int) -> Array:
    if not x.ndim:
        return x[None][:size]
    return jnp.moveaxis(x[_windows(x, dim, size, step)], axis_of(x, dim) + 1, -1)


@register(aten.unfold_backward)
def fold(slope: Array, shape: Sequence[int], dim: int, size: int, step: int) -> Array:
    if not shape:
        return slope.sum()
    x = jnp.zeros(shape, slope.dtype)
    return x.at[_windows(x, dim, size, step)].add(jnp.moveaxis(slope, -1, axis_of(x, dim) + 1))
