"""Lowers what torch cannot decompose of its norms, which is the gradient of a weight's."""

import torch
from jax import Array

from twinstep_bridge.operators.widening import in_float32
from twinstep_bridge.registry import register


@register(torch.ops.aten._weight_norm_interface_backward.default)
@in_float32
def _weight_norm_backward(
    slope: Array, direction: Array, gain: Array, norms: Array, dim: int
) -> tuple[Array, Array]:
    others = [axis for axis in range(direction.ndim) if axis != dim % direction.ndim]
    along = (slope * direction).sum(others).reshape(norms.shape) / norms
    return gain / norms * (slope - direction * along / norms), along.reshape(gain.shape)
