"""Lowers convolutions, transposed or not, in one to three dimensions."""

from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from twinstep_bridge.operators.norms import chosen
from twinstep_bridge.operators.widening import widened
from twinstep_bridge.registry import register
from twinstep_jax.convolution import convolve
from twinstep_jax.tuning import is_for_cpu

aten = torch.ops.aten


@register(aten.convolution.default)
def _convolution(x: Array, weight: Array, bias: Array | None, *geometry: Any) -> Array:
    y = _convolved(jnp.moveaxis(x, 1, -1), weight, *geometry)
    return jnp.moveaxis(y if bias is None else y + bias, -1, 1)


@register(aten.convolution_backward.default)
def _convolution_backward(slope: Array, x: Array, weight: Array, _: Any, *rest: Any) -> list[Any]:
    *geometry, wanted = rest
    x, slope = jnp.moveaxis(x, 1, -1), jnp.moveaxis(slope, 1, -1)
    of_x, of_weight = jax.vjp(lambda x, w: _convolved(x, w, *geometry), x, weight)[1](slope)
    slopes = jnp.moveaxis(of_x, -1, 1), of_weight, widened(slope).sum(range(slope.ndim - 1))
    return chosen(slopes, wanted)


def _convolved(
    x: Array,
    weight: Array,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Array:
    """Takes the channels last, where XLA is quickest, and the weight in torch's layout."""
    window = weight.shape[2:]
    stride, padding, dilation, output_padding, ones = (
        each * (len(window) // len(each))
        for each in (stride, padding, dilation, output_padding, [1])
    )
    edges, spacing = [(each, each) for each in padding], ones
    if transposed:
        grouped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = jnp.flip(grouped.reshape(-1, *grouped.shape[2:]), range(2, weight.ndim))
        margins = (d * (k - 1) - p for d, k, p in zip(dilation, window, padding, strict=True))
        edges = [(each, each + more) for each, more in zip(margins, output_padding, strict=True)]
        stride, spacing = ones, stride
    axes = "DHW"[-len(window) :]
    return (convolve if is_for_cpu() else lax.conv_general_dilated)(
        x,
        jnp.moveaxis(weight, (0, 1), (-1, -2)),
        stride,
        edges,
        lhs_dilation=spacing,
        rhs_dilation=dilation,
        dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        feature_group_count=groups,
        precision=None,
    )
