"""Provides group normalisation with an explicit gradient, which takes fewer passes on a CPU."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

__all__ = ["GroupNorm"]


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _grouped(x: Array, scale: Array, bias: Array, groups: int, eps: float) -> Array:
    """Normalises `x`, which has the shape (example, position, channel)."""
    return _forward(x, scale, bias, groups, eps)[0]


def _over_groups(sums: Array, groups: int, positions: int) -> Array:
    """Turns each channel's sum into its group's mean, with the shape (example, 1, channel)."""
    size = sums.shape[1] // groups
    means = sums.reshape(len(sums), groups, size).sum(2) / (size * positions)
    return jnp.repeat(means, size, 1)[:, None]


def _forward(x: Array, scale: Array, bias: Array, groups: int, eps: float) -> tuple[Array, Any]:
    mean = _over_groups(x.sum(1), groups, x.shape[1])
    inverse = jax.lax.rsqrt(_over_groups(jnp.square(x - mean).sum(1), groups, x.shape[1]) + eps)
    return (x - mean) * (inverse * scale) + bias, (x, mean, inverse, scale)


def _backward(groups: int, eps: float, saved: Any, slope: Array) -> tuple[Array, Array, Array]:
    x, mean, inverse, scale = saved
    summed, along = slope.sum(1), (slope * (x - mean)).sum(1) * inverse[:, 0]
    shift, stretch = (_over_groups(each * scale, groups, x.shape[1]) for each in (summed, along))
    inner = slope * (inverse * scale) - (x - mean) * (inverse * inverse * stretch) - inverse * shift
    return inner, along.sum(0), summed.sum(0)


_grouped.defvjp(_forward, _backward)


class GroupNorm(nnx.GroupNorm):
    """Extends `nnx.GroupNorm` with a gradient that XLA runs faster on a CPU.

    It normalises `channels`, on the last axis, in `groups` groups, and has a scale and a bias. A
    trainer on a CPU sets `fused`, which selects the custom gradient. Forward-mode differentiation
    (`jax.jvp`) cannot pass through the layer then.
    """

    def __init__(self, channels: int, groups: int, eps: float, rngs: nnx.Rngs) -> None:
        super().__init__(channels, groups, epsilon=eps, use_fast_variance=False, rngs=rngs)
        self.fused = False

    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        """Normalises `x`. With a `mask`, it always uses Flax's own implementation."""
        if mask is not None or not self.fused or self.scale is None or self.bias is None:
            return super().__call__(x, mask=mask)
        rows = x.astype(jnp.float32).reshape(len(x), math.prod(x.shape[1:-1]), x.shape[-1])
        y = _grouped(rows, self.scale[...], self.bias[...], self.num_groups, self.epsilon)
        return y.reshape(x.shape)
