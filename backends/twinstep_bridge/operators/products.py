"""Lowers products of matrices. Narrow floats are multiplied as they are, and summed in float32."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from twinstep_bridge.operators.widening import widened
from twinstep_bridge.registry import register

aten = torch.ops.aten


@register(aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)
def _product(x: Array, y: Array) -> Array:
    return jnp.matmul(x, y, preferred_element_type=widened(x).dtype)


def _added_to(product: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def lowering(start: Array, x: Array, y: Array, *, beta: Any, alpha: Any) -> Array:
        result = product(x, y) if alpha == 1 else alpha * product(x, y)
        # With beta=0 the start may be uninitialised, and its NaNs do not count.
        return result + beta * widened(start) if beta else result

    return lowering


register(aten.addmm.default, aten.baddbmm.default, aten.addmv.default)(_added_to(_product))
register(aten.addbmm.default)(_added_to(lambda x, y: _product(x, y).sum(0)))


@register(aten._trilinear.default)
def _trilinear(x: Array, y: Array, z: Array, *axes: Any) -> Array:
    """Serves `nn.Bilinear`. `axes` lists those that each factor lacks, and then those to sum."""
    *lacking, summed, _ = axes
    every = range(x.ndim + len(lacking[0]))
    operands: list[Any] = []
    for factor, absent in zip((x, y, z), lacking, strict=True):
        operands += factor, [axis for axis in every if axis not in absent]
    return jnp.einsum(*operands, [axis for axis in every if axis not in summed])
