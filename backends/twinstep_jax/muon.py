"""Gives Muon the form of an Optax transformation, for a single parameter."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from twinstep.contracts.matrices import MatrixAxes
from twinstep.contracts.muon_config import MuonConfig
from twinstep.training import muon

_DTYPES = {"fp32": jnp.float32, "bf16": jnp.bfloat16}


class Momentum(NamedTuple):
    count: Any
    trace: jax.Array


def scale_by_muon(settings: MuonConfig, axes: MatrixAxes | None) -> optax.GradientTransformation:
    """Takes `axes` in Flax's layout. They are not needed to initialise the state."""

    def init(weight: Any) -> Any:
        return Momentum(jnp.zeros((), jnp.int32), jnp.zeros_like(weight))

    def update(gradient: Any, state: Any, weight: Any = None) -> Any:
        assert axes
        count = state.count + 1
        average = state.trace + (1 - settings.momentum) * (gradient - state.trace)
        raw = muon.direction(settings, gradient, average, count).astype(_DTYPES[settings.precision])
        change = muon.orthogonalised(jnp, _add_product, settings, axes, raw).astype(gradient.dtype)
        return muon.scale(settings, axes, gradient.shape) * change, Momentum(count, average)

    return optax.GradientTransformation(init, update)


def _add_product(c: jax.Array, a: jax.Array, b: jax.Array, beta: float, alpha: float) -> jax.Array:
    product = jnp.matmul(a, b, preferred_element_type=jnp.float32)
    return (beta * c.astype(jnp.float32) + alpha * product).astype(c.dtype)
