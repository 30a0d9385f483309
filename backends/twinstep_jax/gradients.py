"""Computes gradients that a model uses inside its step. `twinstep_lightning` has the same names."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.lax import stop_gradient

from twinstep.contracts.outputs import Outputs

__all__ = ["probe", "weight_gradient_norms"]

_GAIN = 2.0**10
"""Scales the loss in `probe`, so that its gradients do not underflow in float16."""


def probe(
    module: nnx.Module, x: Array, losses: Sequence[Callable[[Any, Array], Outputs]]
) -> list[tuple[Outputs, Array]]:
    """Evaluates several losses at `x`, and returns the outputs and the gradient of each.

    Each of `losses` is called as `loss(module, x)`, and returns outputs whose `loss` has a value
    per example. The result has one pair for each: those outputs, and the float32 gradient of the
    summed `loss` with respect to `x`.

    The returned `loss` passes that gradient on to `x` and to nothing else, so that no network
    inside it is run backwards twice. The weights of `module` get no gradient from it.
    """
    graph, state = nnx.split(module)

    def total(leaf: Array, loss: Callable[[Any, Array], Outputs]) -> tuple[Array, Outputs]:
        outputs = loss(nnx.merge(graph, stop_gradient(state), copy=True), leaf)
        return outputs["loss"].sum() * _GAIN, outputs

    found = []
    for loss in losses:
        slope, outputs = jax.grad(total, has_aux=True)(stop_gradient(x).astype(jnp.float32), loss)
        outputs, slope = stop_gradient((outputs, slope / _GAIN))
        outputs["loss"] += ((x - stop_gradient(x)) * slope).reshape(len(x), -1).sum(1)
        found.append((outputs, slope))
    return found


def weight_gradient_norms(
    layer: nnx.Linear | nnx.Conv, inputs: Array, slopes: Sequence[Array]
) -> Array:
    """Returns the norm of the gradient at a layer's weight, for each of `slopes`.

    `layer` is a linear or convolution layer that was applied to `inputs`. Each of `slopes` is a
    gradient at its output, such as `probe` returns. The weight's gradient is summed over the global
    batch before its L2 norm is taken.
    """
    graph, state = nnx.split(layer)

    def apply(weights: Any) -> Array:
        copy = nnx.merge(graph, weights, copy=True)
        copy.dtype = jnp.float32
        return copy(stop_gradient(inputs))

    _, pull_back = jax.vjp(apply, stop_gradient(state))
    return jnp.stack(
        [jnp.linalg.norm(pull_back(each)[0]["kernel"][...].ravel()) for each in slopes]
    )
