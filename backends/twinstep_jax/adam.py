"""Implements what Optax lacks: Adam without bias correction, and Adam with 16-bit moments."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from twinstep.contracts.optimizer_config import RuleConfig
from twinstep.training.adam_bf16 import HALF_STEP, LARGEST


class Moments(NamedTuple):
    count: Any
    mu: jax.Array
    nu: jax.Array


class Bf16Moments(NamedTuple):
    count: Any
    mu: jax.Array
    nu_code: jax.Array


def encode(square: jax.Array) -> jax.Array:
    """Packs a second moment into bfloat16, as `twinstep.training.adam_bf16` describes."""
    cube = jnp.minimum(square * square * square, LARGEST)
    # XLA is free to leave out a cast to bfloat16 and back, so this rounds explicitly.
    code = jax.lax.reduce_precision(cube, exponent_bits=8, mantissa_bits=7)
    nearer = jnp.abs(code - cube) < jnp.abs(HALF_STEP * code - cube)
    return jnp.where(nearer, code, -code).astype(jnp.bfloat16)


def decode(code: jax.Array) -> jax.Array:
    code = code.astype(jnp.float32)
    return jnp.cbrt(jnp.where(code < 0, -HALF_STEP * code, code))


def scale_by_adam(rule: RuleConfig) -> optax.GradientTransformation:
    """Returns Adam's scaling of the gradient, for a single parameter and not a tree of them."""
    in_16_bits, (beta1, beta2) = rule.name == "adam_bf16", rule.betas

    def stored(count: Any, mean: jax.Array, square: jax.Array) -> Any:
        if in_16_bits:
            return Bf16Moments(count, mean.astype(jnp.bfloat16), encode(square))
        return Moments(count, mean, square)

    def init(weight: Any) -> Any:
        return stored(jnp.zeros((), jnp.int32), jnp.zeros_like(weight), jnp.zeros_like(weight))

    def update(gradient: Any, state: Any, weight: Any = None) -> Any:
        count = state.count + 1
        mean = beta1 * state.mu.astype(gradient.dtype) + (1 - beta1) * gradient
        square = (
            beta2 * (decode(state.nu_code) if in_16_bits else state.nu) + (1 - beta2) * gradient**2
        )
        state = stored(count, mean, square)
        if rule.bias_correction:
            mean, square = mean / (1 - beta1**count), square / (1 - beta2**count)
        return mean / (jnp.sqrt(square) + rule.eps), state

    return optax.GradientTransformation(init, update)
