"""Lowers complex numbers' own operators, and Fourier transforms."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from twinstep_bridge.operators.operands import Out, aten
from twinstep_bridge.registry import register

register(aten.complex)(lambda real, imaginary: lax.complex(*jnp.broadcast_arrays(real, imaginary)))
register(aten.polar)(lambda size, angle: lax.complex(size * jnp.cos(angle), size * jnp.sin(angle)))
register(aten.view_as_complex)(lambda x: lax.complex(x[..., 0], x[..., 1]))
register(aten.view_as_real)(lambda x: jnp.stack([x.real, x.imag], -1))
register(aten._conj, aten._conj_physical)(lambda x: x.conj())
register(aten._neg_view)(lambda x: -x)


@register(aten.angle)
def angle(x: Array) -> Array:
    return jnp.angle(x) if x.dtype.kind == "c" else jnp.where(jnp.isnan(x), x, jnp.pi * (x < 0))


register(aten.fft_fftfreq)(lambda size, spacing, out: jnp.fft.fftfreq(size, spacing))
register(aten.fft_rfftfreq)(lambda size, spacing, out: jnp.fft.rfftfreq(size, spacing))


def _scale(shape: Sequence[int], dims: Sequence[int], normalization: int) -> float:
    """Divides by 1, by the root of the signal's size or by that size, for modes 0, 1 and 2."""
    return math.prod(shape[each] for each in dims) ** (-normalization / 2)


@register(aten._fft_c2c)
def transform(x: Array, dims: Sequence[int], normalization: int, forward: bool) -> Array:
    for dim in dims:  # XLA takes at most three at once.
        x = jnp.fft.fft(x, axis=dim) if forward else jnp.fft.ifft(x, axis=dim, norm="forward")
    return x * _scale(x.shape, dims, normalization)


@register(aten._fft_r2c)
def transform_real(x: Array, dims: Sequence[int], normalization: int, onesided: bool) -> Array:
    if not onesided:
        return transform(x, dims, normalization, True)
    half = transform(jnp.fft.rfft(x, axis=dims[-1]), dims[:-1], 0, True)
    return half * _scale(x.shape, dims, normalization)


@register(aten._fft_c2r)
def invert_to_real(x: Array, dims: Sequence[int], normalization: int, size: int, out: Out) -> Array:
    signal = jnp.fft.irfft(transform(x, dims[:-1], 0, False), size, dims[-1], "forward")
    return signal * _scale(out.shape, dims, normalization)
