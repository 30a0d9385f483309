"""Provides layers that behave exactly like their namesakes in `twinstep_lightning`."""

import jax
import jax.numpy as jnp
from flax import nnx

__all__ = ["BatchNorm"]


class BatchNorm(nnx.Module):
    """Normalises each channel over the global batch, with the channels on the last axis.

    `momentum` is the share of the running statistics that each training pass keeps, as in Flax. The
    running variance is the biased one. The output is float32.
    """

    def __init__(self, channels: int, eps: float = 1e-5, momentum: float = 0.99) -> None:
        self.weight, self.bias = nnx.Param(jnp.ones(channels)), nnx.Param(jnp.zeros(channels))
        self.running_mean = nnx.BatchStat(jnp.zeros(channels))
        self.running_var = nnx.BatchStat(jnp.ones(channels))
        self.eps, self.momentum, self.use_running_average = eps, momentum, False

    def __call__(self, x: jax.Array) -> jax.Array:
        """Normalises `x`. Training uses the batch's statistics, and updates the running ones."""
        x = x.astype(jnp.float32)
        mean, variance = self.running_mean[...], self.running_var[...]
        if not self.use_running_average:
            axes = tuple(range(x.ndim - 1))
            mean, variance = x.mean(axes), x.var(axes)
            for running, value in ((self.running_mean, mean), (self.running_var, variance)):
                running[...] += (1 - self.momentum) * (jax.lax.stop_gradient(value) - running[...])
        return (x - mean) * (jax.lax.rsqrt(variance + self.eps) * self.weight[...]) + self.bias[...]
