"""Holds a first few operators."""

import jax.numpy as jnp
import torch

from twinstep_bridge.registry import register

aten = torch.ops.aten
register(aten.clone, aten.detach, aten.alias, aten.lift_fresh_copy)(lambda x: x)
register(aten.view.default, aten._unsafe_view)(lambda x, shape, out: x.reshape(out.shape))
register(aten.expand)(lambda x, shape, out: jnp.broadcast_to(x, out.shape))
register(aten._to_copy)(lambda x, out: x.astype(out.dtype))
register(aten.copy)(lambda x, source, _, out: jnp.broadcast_to(source, out.shape))
register(aten.empty, aten.new_empty_strided, aten.empty_like)(
    lambda *_, out: jnp.zeros(out.shape, out.dtype)
)
register(aten.t)(lambda x: x.T)
register(aten.mm)(lambda x, y: x @ y)
register(aten.addmm)(lambda b, x, y, beta, alpha: beta * b + alpha * (x @ y))
register(aten.mul.Tensor, aten.mul.Scalar)(lambda x, y: x * y)
register(aten.div.Tensor, aten.div.Scalar)(lambda x, y: x / y)
register(aten.add.Tensor)(lambda x, y, alpha: x + alpha * y)
register(aten.lt)(lambda x, y: x < y)
register(aten.sum.dim_IntList)(lambda x, axes, keep: x.sum(axes or None, keepdims=keep))
register(aten.sum.default)(lambda x: x.sum())
