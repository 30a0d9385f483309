"""Lowers `as_strided`, where the view's elements can be found among those of its input.

Autograd uses it for every write through a view. Such a view is mostly a slice, and is lowered as
one, which keeps the batch shardable.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from torch import Tensor, fx

from twinstep_bridge.operators.operands import INT32, aten, cast, recorded
from twinstep_bridge.registry import register

Sizes = Sequence[int]


@register(aten.as_strided)
def as_strided(
    x: Array, shape: Sizes, strides: Sizes, offset: int | None, *, node: fx.Node
) -> Array:
    if not math.prod(shape):
        return jnp.zeros(shape, x.dtype)
    base = recorded(node, 0)
    start = 0 if offset is None else offset - base.storage_offset()
    memory = x.transpose(_memory_order(base))
    if block := _block(base, shape, strides, start):
        sizes = [shape[each] for each in _descending(strides)]
        return memory[block].reshape(sizes).transpose(np.argsort(_descending(strides)))
    return memory.ravel()[_addresses(base, shape, strides, start)]


@register(aten.as_strided_scatter)
def as_strided_scatter(
    x: Array, part: Array, shape: Sizes, strides: Sizes, offset: int | None, *, node: fx.Node
) -> Array:
    if not part.size:
        return x
    base, part = recorded(node, 0), cast(part, x.dtype)
    start = 0 if offset is None else offset - base.storage_offset()
    memory = x.transpose(_memory_order(base))
    if block := _block(base, shape, strides, start):
        part = part.transpose(_descending(strides)).reshape(memory[block].shape)
        written = memory.at[block].set(part)
    elif _overlaps(shape, strides):
        raise NotImplementedError("a write to a view whose elements overlap")
    else:
        written = memory.ravel().at[_addresses(base, shape, strides, start)].set(part)
    return written.reshape(memory.shape).transpose(np.argsort(_memory_order(base)))


def _descending(strides: Sizes) -> list[int]:
    return sorted(range(len(strides)), key=lambda each: -strides[each])


def _memory_order(base: Tensor) -> list[int]:
    return _descending(base.stride())


def _extent(shape: Sizes, strides: Sizes) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _overlaps(shape: Sizes, strides: Sizes) -> bool:
    """Tells whether two elements might share an address."""
    reach = 0
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def _block(base: Tensor, shape: Sizes, strides: Sizes, start: int) -> tuple[slice, ...] | None:
    """Returns the slices of `base`, in memory order, that hold just the view's elements."""
    if start < 0 or _overlaps(base.shape, base.stride()):
        return None
    waiting = [(shape[each], strides[each]) for each in _descending(strides) if shape[each] > 1]
    block = []
    for dim in _memory_order(base):
        first, count, step, unit = 0, 1, 1, base.stride(dim)
        if base.shape[dim] > 1:
            first, start = divmod(start, unit)
            if waiting and waiting[0][1] >= unit and waiting[0][1] % unit == 0:
                count, stride = waiting.pop(0)
                step = stride // unit
        if (last := first + (count - 1) * step) >= base.shape[dim]:
            return None
        block.append(slice(first, last + 1, step))
    return None if start or waiting else tuple(block)


def _addresses(base: Tensor, shape: Sizes, strides: Sizes, start: int) -> Array:
    if _overlaps(base.shape, base.stride()) or _extent(base.shape, base.stride()) != base.numel():
        raise NotImplementedError("strides over a tensor whose memory has gaps or overlaps")
    if start < 0 or start + _extent(shape, strides) > min(base.numel(), INT32.max):
        raise NotImplementedError("strides that reach outside the tensor, or past 2³¹ elements")
    steps = (lax.broadcasted_iota(jnp.int32, shape, dim) * by for dim, by in enumerate(strides))
    return sum(steps, jnp.full(shape, start))
