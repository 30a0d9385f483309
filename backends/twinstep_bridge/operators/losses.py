"""Lowers the negative log-likelihood. A label out of range gives NaN, where torch would raise."""

import jax.numpy as jnp
import torch
from jax import Array, lax

from twinstep_bridge.operators.widening import in_float32
from twinstep_bridge.registry import register

aten = torch.ops.aten
_NONE, _MEAN = 0, 1


@register(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
@in_float32
def _nll(
    scores: Array, labels: Array, weight: Array | None, reduction: int, ignored: int
) -> tuple[Array, Array]:
    axis, labels, shares = _weighted(scores, labels, weight, ignored)
    picked = jnp.take_along_axis(scores, labels, axis, mode="clip")
    losses = jnp.where(labels == ignored, 0, -picked * shares).squeeze(axis)
    if reduction == _NONE and losses.ndim:
        return losses, jnp.zeros(())
    return losses.sum() / (shares.sum() if reduction == _MEAN else 1), shares.sum()


@register(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
@in_float32
def _nll_backward(
    slope: Array,
    scores: Array,
    labels: Array,
    weight: Array | None,
    reduction: int,
    ignored: int,
    total: Array,
) -> Array:
    axis, labels, shares = _weighted(scores, labels, weight, ignored)
    slope = slope.reshape(labels.shape) if slope.ndim else slope
    slopes = jnp.where(labels == ignored, 0, -shares * slope / (total if reduction == _MEAN else 1))
    classes = lax.broadcasted_iota(labels.dtype, scores.shape, axis)
    return jnp.where(classes == labels.clip(0, scores.shape[axis] - 1), slopes, 0)


def _weighted(
    scores: Array, labels: Array, weight: Array | None, ignored: int
) -> tuple[int, Array, Array]:
    """Returns the axis of the classes, the labels with that axis, and each label's weight."""
    axis = min(1, scores.ndim - 1)
    labels = (jnp.expand_dims(labels, 1) if axis else labels.reshape(1)).astype(jnp.int32)
    is_class = (labels >= 0) & (labels < scores.shape[axis])
    shares = jnp.where(is_class, 1.0 if weight is None else weight[labels], jnp.nan)
    return axis, labels, jnp.where(labels == ignored, 0, shares)
