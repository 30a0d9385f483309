"""Lowers layer, group and weight norms.

Batch and instance norms are left to torch's decomposition, which also moves the running statistics.
"""

from collections.abc import Sequence
from typing import Any

import torch
from jax import Array, lax

from twinstep_bridge.operators.widening import in_float32
from twinstep_bridge.registry import register

aten = torch.ops.aten
_WITHIN_GROUP = 2, 3


def _normalised(x: Array, axes: Sequence[int], eps: float, weight: Any, bias: Any) -> list[Array]:
    """Returns the result, the mean, and the inverse of the standard deviation."""
    mean = x.mean(axes, keepdims=True)
    inverse = lax.rsqrt(lax.square(x - mean).mean(axes, keepdims=True) + eps)
    y = (x - mean) * (inverse if weight is None else inverse * weight)
    return [y if bias is None else y + bias, mean, inverse]


def _slopes(slope: Array, x: Array, axes: Sequence[int], inverse: Array, weight: Any) -> Any:
    """Returns the gradients at the input, and at the weight and the bias before they are summed."""
    # torch may have rounded the mean that it saved to 16 bits.
    unit = (x - x.mean(axes, keepdims=True)) * inverse
    at_unit = slope if weight is None else slope * weight
    along = unit * (at_unit * unit).mean(axes, keepdims=True)
    return inverse * (at_unit - at_unit.mean(axes, keepdims=True) - along), slope * unit, slope


def chosen(slopes: Sequence[Array], wanted: Sequence[bool]) -> list[Array | None]:
    return [each if is_wanted else None for each, is_wanted in zip(slopes, wanted, strict=True)]


@register(aten.native_layer_norm.default)
@in_float32
def _layer_norm(x: Array, shape: list[int], weight: Any, bias: Any, eps: float) -> list[Array]:
    return _normalised(x, range(x.ndim - len(shape), x.ndim), eps, weight, bias)


@register(aten.native_layer_norm_backward.default)
@in_float32
def _layer_norm_backward(slope: Array, x: Array, shape: list[int], *rest: Any) -> list[Any]:
    (_, inverse, weight, _, wanted), first = rest, x.ndim - len(shape)
    of_x, *affine = _slopes(slope, x, range(first, x.ndim), inverse, weight)
    return chosen([of_x, *(each.sum(range(first)) for each in affine)], wanted)


def _by_group(values: Array | None, groups: int) -> Array | None:
    return None if values is None else values.reshape(groups, -1, 1)


@register(aten.native_group_norm.default)
@in_float32
def _group_norm(x: Array, weight: Any, bias: Any, *settings: Any) -> list[Array]:
    batch, channels, area, groups, eps = settings
    grouped = x.reshape(batch, groups, channels // groups, area)
    affine = _by_group(weight, groups), _by_group(bias, groups)
    y, *statistics = _normalised(grouped, _WITHIN_GROUP, eps, *affine)
    return [y.reshape(x.shape), *(each.squeeze(_WITHIN_GROUP) for each in statistics)]


@register(aten.native_group_norm_backward.default)
@in_float32
def _group_norm_backward(slope: Array, x: Array, _: Any, inverse: Array, *rest: Any) -> list[Any]:
    weight, batch, channels, area, groups, wanted = rest
    slope, grouped = (each.reshape(batch, groups, channels // groups, area) for each in (slope, x))
    inverse, weight = inverse[..., None, None], _by_group(weight, groups)
    of_x, *affine = _slopes(slope, grouped, _WITHIN_GROUP, inverse, weight)
    return chosen([of_x.reshape(x.shape), *(each.sum((0, 3)).ravel() for each in affine)], wanted)


@register(aten._weight_norm_interface_backward.default)
@in_float32
def _weight_norm_backward(
    slope: Array, direction: Array, gain: Array, norms: Array, dim: int
) -> tuple[Array, Array]:
    others = [axis for axis in range(direction.ndim) if axis != dim % direction.ndim]
    along = (slope * direction).sum(others).reshape(norms.shape) / norms
    return gain / norms * (slope - direction * along / norms), along.reshape(gain.shape)
