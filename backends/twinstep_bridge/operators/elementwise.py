"""Lowers arithmetic and the other functions that apply to each element."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from jax.scipy import special

from twinstep_bridge.checks import require
from twinstep_bridge.operators.operands import (
    INT32,
    Out,
    aten,
    cast,
    is_inexact,
    operand,
    promoted,
)
from twinstep_bridge.registry import register
from twinstep_jax.tuning import is_for_cpu


def _computed_once(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """XLA takes a sine for cheap, and would compute a rotary table again for every head and row.

    On a CPU it fuses across a barrier, but not across a branch whose condition is behind one.
    """

    def apart(x: Array) -> Array:
        return lax.cond(lax.optimization_barrier(True), function, lambda x: x, x)

    return lambda x: apart(x) if is_for_cpu() else function(x)


def _on_floats(rounding: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: rounding(x) if is_inexact(x.dtype) else x


def _sign(x: Array) -> Array:
    """Gives 0 for NaN, as torch does."""
    if x.dtype.kind in "bc":
        return x if x.dtype.kind == "b" else jnp.sign(x)
    return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


def _digamma(x: Array) -> Array:
    return jnp.where(x == 0, jnp.copysign(jnp.inf, -x), special.digamma(x))


def _lerp(start: Array, end: Array, weight: Array) -> Array:
    """Measures from the nearer end, so that both ends are exact."""
    span = end - start
    return jnp.where(abs(weight) < 0.5, start + weight * span, end - span * (1 - weight))


def _dividing(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    def divide(x: Array, y: Array) -> Array:
        if not is_inexact(y.dtype):
            require(y != 0)
        return function(x, y)

    return divide


@_dividing
def _floor_divide(x: Array, y: Array) -> Array:
    if not is_inexact(y.dtype):
        return x // y
    return jnp.where(y == 0, x / y, x // y)


@_dividing
def _truncate_divide(x: Array, y: Array) -> Array:
    if not is_inexact(y.dtype):
        return lax.div(*jnp.broadcast_arrays(x, y))
    # XLA would multiply by a constant's reciprocal, which can fall short of a whole number.
    return jnp.trunc(x / lax.optimization_barrier(jnp.broadcast_arrays(x, y)[1]))


_PROMOTED: dict[Any, Callable[..., Any]] = {
    aten.acos: jnp.acos,
    aten.acosh: jnp.acosh,
    aten.asin: jnp.asin,
    aten.asinh: jnp.asinh,
    aten.atan: jnp.atan,
    aten.atan2: jnp.atan2,
    aten.atanh: jnp.atanh,
    aten.bitwise_and: jnp.bitwise_and,
    aten.bitwise_left_shift: jnp.left_shift,
    aten.bitwise_not: jnp.invert,
    aten.bitwise_or: jnp.bitwise_or,
    aten.bitwise_right_shift: jnp.right_shift,
    aten.bitwise_xor: jnp.bitwise_xor,
    aten.__lshift__: jnp.left_shift,
    aten.__rshift__: jnp.right_shift,
    aten.ceil: _on_floats(jnp.ceil),
    aten.copysign: jnp.copysign,
    aten.cos: _computed_once(jnp.cos),
    aten.cosh: jnp.cosh,
    aten.digamma: _digamma,
    aten.erf: special.erf,
    aten.erfc: special.erfc,
    aten.erfinv: special.erfinv,
    aten.exp: jnp.exp,
    aten.exp2: lambda x: 2.0**x,  # jnp.exp2 is not exact for whole numbers.
    aten.expm1: jnp.expm1,
    aten.floor: _on_floats(jnp.floor),
    aten.floor_divide: _floor_divide,
    aten.fmax: jnp.fmax,
    aten.fmin: jnp.fmin,
    aten.fmod: _dividing(jnp.fmod),
    aten.gcd: jnp.gcd,
    aten.hypot: jnp.hypot,
    aten.i0: special.i0,
    aten.igamma: special.gammainc,
    aten.igammac: special.gammaincc,
    aten.lerp: _lerp,
    aten.lgamma: special.gammaln,
    aten.log: jnp.log,
    aten.log10: jnp.log10,
    aten.log1p: jnp.log1p,
    aten.log2: jnp.log2,
    aten.logaddexp: jnp.logaddexp,
    aten.maximum: jnp.maximum,
    aten.minimum: jnp.minimum,
    aten.mul: jnp.multiply,
    aten.neg: jnp.negative,
    aten.nextafter: jnp.nextafter,
    aten.reciprocal: jnp.reciprocal,
    aten.remainder: _dividing(jnp.remainder),
    aten.round.default: _on_floats(jnp.round),
    aten.rsqrt: lax.rsqrt,
    aten.sgn: _sign,
    aten.sign: _sign,
    aten.sin: _computed_once(jnp.sin),
    aten.sinh: jnp.sinh,
    aten.special_i0e: special.i0e,
    aten.special_i1: special.i1,
    aten.special_i1e: special.i1e,
    aten.special_ndtri: special.ndtri,
    aten.sqrt: jnp.sqrt,
    aten.tan: jnp.tan,
    aten.trunc: _on_floats(jnp.trunc),
    aten.sigmoid: jax.nn.sigmoid,
    aten.tanh: jnp.tanh,
    aten.sigmoid_backward: lambda slope, y: slope * jnp.conj((1 - y) * y),
    aten.tanh_backward: lambda slope, y: slope * jnp.conj(1 - y * y),
}
for _operator, _function in _PROMOTED.items():
    register(_operator)(promoted(_function))

register(aten.abs)(lambda x: jnp.abs(x))


def _scaled(x: Any, factor: Any, out: Out) -> Array:
    x = operand(x, out.dtype)
    return x if factor == 1 else x * operand(factor, out.dtype)


@register(aten.add)
def add(x: Any, y: Any, alpha: Any, *, out: Out) -> Array:
    return operand(x, out.dtype) + _scaled(y, alpha, out)


@register(aten.sub)
def subtract(x: Any, y: Any, alpha: Any, *, out: Out) -> Array:
    return operand(x, out.dtype) - _scaled(y, alpha, out)


@register(aten.rsub)
def subtract_from(x: Any, y: Any, alpha: Any, *, out: Out) -> Array:
    return subtract(y, x, alpha, out=out)


@register(aten.div)
def divide(x: Any, y: Any, *, rounding_mode: str | None = None, out: Out) -> Array:
    ways = {None: jnp.divide, "floor": _floor_divide, "trunc": _truncate_divide}
    return promoted(ways[rounding_mode])(x, y, out=out)


@register(aten.pow)
def power(base: Any, exponent: Any, *, out: Out) -> Array:
    base = operand(base, out.dtype)
    if isinstance(exponent, int | float) and base.dtype != bool:
        if exponent in (-2, -1, 0, 1, 2, 3):
            return base ** int(exponent)
        if abs(exponent) == 0.5:
            return jnp.sqrt(base) if exponent > 0 else lax.rsqrt(base)
    exponent = operand(exponent, out.dtype)
    if is_inexact(out.dtype):
        return base**exponent
    return jnp.where((exponent < 0) & (abs(base) != 1), 0, base ** abs(exponent))


@register(aten.round.decimals)
def round_to(x: Array, *, decimals: int, out: Out) -> Array:
    x, scale = operand(x, out.dtype), 10.0 ** abs(decimals)
    return jnp.round(x * scale) / scale if decimals >= 0 else jnp.round(x / scale) * scale


@register(aten.polygamma)
def polygamma(order: int, x: Array, *, out: Out) -> Array:
    x = operand(x, out.dtype)
    if not order:
        return _digamma(x)
    # XLA's series is far off for negative arguments, so those are reflected.
    slope = np.polynomial.Polynomial([0, np.pi])  # Of π cot πx, as a polynomial in cot πx.
    for _ in range(order):
        slope = slope.deriv() * [-np.pi, 0, -np.pi]
    direct = special.polygamma(order, jnp.where(x < 0, 1 - x, x))
    poles = jnp.polyval(slope.coef[::-1].astype(x.dtype), 1 / jnp.tan(jnp.pi * (x - x.round())))
    return jnp.where(x < 0, (-1) ** order * direct - poles, jnp.where(x == jnp.inf, 0, direct))


@register(aten.clamp, aten.clamp_min)
def clamp(x: Array, low: Any, high: Any = None, *, out: Out) -> Array:
    x = operand(x, out.dtype)
    if x.dtype == jnp.int32:  # No element reaches a bound that lies beyond 32 bits.
        low = max(low, INT32.min) if isinstance(low, int) else low
        high = min(high, INT32.max) if isinstance(high, int) else high
    x = x if low is None else jnp.maximum(x, operand(low, out.dtype))
    return x if high is None else jnp.minimum(x, operand(high, out.dtype))


register(aten.clamp_max)(lambda x, high, out: clamp(x, None, high, out=out))


@register(aten.where, torch.ops.prims.where)
def where(condition: Array, x: Any, y: Any, *, out: Out) -> Array:
    return jnp.where(condition, cast(x, out.dtype), cast(y, out.dtype))


register(aten.masked_fill)(lambda x, mask, value, out: where(mask, value, x, out=out))
