"""Gradients that a model looks at inside its step. `twinstep_lightning` has the same names."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.lax import stop_gradient

from twinstep.contracts.outputs import Outputs

_GAIN = 2.0**10
"""Keeps a probe's backward pass out of float16's underflow."""


def probe(
    module: nnx.Module, x: Array, losses: Sequence[Callable[[Any, Array], Outputs]]
) -> list[tuple[Outputs, Array]]:
    """Each loss's outputs, and the gradient at `x` of its `loss`, which has a value per example.

    The returned `loss` passes that gradient on to `x` and to nothing else, so that no network
    inside it is run backwards twice.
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
    """Over the global batch, for a linear or convolution layer and gradients at its output."""
    graph, state = nnx.split(layer)

    def apply(weights: Any) -> Array:
        copy = nnx.merge(graph, weights, copy=True)
        copy.dtype = jnp.float32
        return copy(stop_gradient(inputs))

    _, pull_back = jax.vjp(apply, stop_gradient(state))
    return jnp.stack(
        [jnp.linalg.norm(pull_back(each)[0]["kernel"][...].ravel()) for each in slopes]
    )
