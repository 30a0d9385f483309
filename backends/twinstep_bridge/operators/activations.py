"""Lowers softmax and the commonest activations. torch's decompositions serve for the others."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array

from twinstep_bridge.operators.widening import in_float32
from twinstep_bridge.registry import register

aten = torch.ops.aten


def _axis(x: Array, dim: int) -> int | None:
    """torch lets a scalar have an axis 0 or -1."""
    return dim if x.ndim else None


@register(aten._softmax.default)
@in_float32
def _softmax(x: Array, dim: int, _: Any) -> Array:
    return jax.nn.softmax(x, _axis(x, dim))


@register(aten._safe_softmax.default)
@in_float32
def _safe_softmax(x: Array, dim: int, _: Any) -> Array:
    is_masked = jnp.isneginf(x).all(_axis(x, dim), keepdims=True)
    return jnp.where(is_masked, 0, jax.nn.softmax(x, _axis(x, dim)))


@register(aten._softmax_backward_data.default)
@in_float32
def _softmax_backward(slope: Array, y: Array, dim: int, _: Any) -> Array:
    return y * (slope - (slope * y).sum(_axis(y, dim), keepdims=True))


@register(aten._log_softmax.default)
@in_float32
def _log_softmax(x: Array, dim: int, _: Any) -> Array:
    return jax.nn.log_softmax(x, _axis(x, dim))


@register(aten._log_softmax_backward_data.default)
@in_float32
def _log_softmax_backward(slope: Array, y: Array, dim: int, _: Any) -> Array:
    return slope - jnp.exp(y) * slope.sum(_axis(y, dim), keepdims=True)


@register(aten.relu.default)
def _relu(x: Array) -> Array:
    return jnp.maximum(x, 0)


@register(aten.threshold_backward.default)
def _threshold_backward(slope: Array, x: Array, threshold: float) -> Array:
    return jnp.where(x <= threshold, 0, slope)


@register(aten.gelu.default)
@in_float32
def _gelu(x: Array, *, approximate: str) -> Array:
    if approximate == "tanh":
        return jax.nn.gelu(x, approximate=True)
    return x / 2 * (1 + jax.lax.erf(x * 0.5**0.5))


@register(aten.gelu_backward.default)
@in_float32
def _gelu_backward(slope: Array, x: Array, *, approximate: str) -> Array:
    return jax.jvp(functools.partial(_gelu, approximate=approximate), [x], [slope])[1]


@register(aten.silu.default)
@in_float32
def _silu(x: Array) -> Array:
    return x * jax.nn.sigmoid(x)


@register(aten.silu_backward.default)
@in_float32
def _silu_backward(slope: Array, x: Array) -> Array:
    gate = jax.nn.sigmoid(x)
    return slope * gate * (1 + x * (1 - gate))


@register(aten.hardshrink_backward.default, aten.softshrink_backward.default)
def _shrink_backward(slope: Array, x: Array, limit: float) -> Array:
    return jnp.where(jnp.abs(x) <= limit, 0, slope)
