"""Lowers the operators that make, copy or convert a tensor."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from twinstep_bridge.operators.operands import Out, aten, cast, is_inexact
from twinstep_bridge.registry import register


def _filled(value: Any, out: Out) -> Array:
    return jnp.broadcast_to(cast(value, out.dtype), out.shape)


register(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor)(
    lambda *_, out: _filled(0, out)
)
register(aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided)(
    lambda *_, out: _filled(0, out)
)
register(aten.ones, aten.ones_like, aten.new_ones)(lambda *_, out: _filled(1, out))
register(aten.full, aten.full_like, aten.new_full, aten.fill, aten.scalar_tensor)(
    lambda *arguments, out: _filled(arguments[-1], out)
)
register(aten.eye)(lambda *_, out: jnp.eye(out.shape[0], out.shape[1], dtype=out.dtype))

register(aten.clone, aten.detach, aten.alias, aten.lift_fresh_copy)(lambda x: x)
register(aten._to_copy)(lambda x, out: cast(x, out.dtype))
register(aten.copy)(lambda x, source, _, out: _filled(source, out))


@register(aten.arange)
def arange(*bounds: Any, out: Out) -> Array:
    start, _, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    (count,) = out.shape
    if is_inexact(out.dtype):  # torch computes these in 64 bits, and rounds once.
        return jnp.asarray((start + step * np.arange(count, dtype=np.float64)).astype(out.dtype))
    cast(int(start) + int(step) * max(count - 1, 0), out.dtype)  # Refuses an end beyond 32 bits.
    return cast(start, out.dtype) + cast(step, out.dtype) * jnp.arange(count, dtype=out.dtype)


@register(aten.linspace.default)
def linspace(start: Any, end: Any, count: int, *, out: Out) -> Array:
    start, end = (start, end) if is_inexact(out.dtype) else (int(start), int(end))
    cast(max(abs(start), abs(end)), out.dtype)  # Refuses an end beyond 32 bits.
    return jnp.asarray(np.linspace(start, end, count).astype(out.dtype))
