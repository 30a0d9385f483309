"""Implements LPIPS in Flax NNX. Pictures are (batch, height, width, channel), in [−1, 1]."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from twinstep_zoo.layers.flax_losses import per_example
from twinstep_zoo.layers.flax_ops import conv, float32
from twinstep_zoo.lpips import DEPTHS, SCALE, SHIFT, Lpips


class Group(nnx.Module):
    def __init__(self, c_in: int, c_out: int, depth: int, pools: bool, rngs: nnx.Rngs) -> None:
        self.pools = pools
        self.convs = nnx.List([conv(c, c_out, rngs=rngs) for c in [c_in] + [c_out] * (depth - 1)])
        self.mix = nnx.Conv(c_out, 1, (1, 1), use_bias=False, rngs=rngs)

    def __call__(self, a: Array, b: Array) -> tuple[Array, Array, Array]:
        a, b = self._features(a), self._features(b)
        return a, b, per_example(self.mix(jnp.square(_normalised(a) - _normalised(b))))

    def _features(self, x: Array) -> Array:
        x = nnx.max_pool(x, (2, 2), (2, 2)) if self.pools else x
        for layer in self.convs:
            x = nnx.relu(layer(x))
        return x


def _normalised(x: Array) -> Array:
    return x / (jnp.sqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-9) + 1e-10)


class Distance(nnx.Module):
    def __init__(self, settings: Lpips, rngs: nnx.Rngs) -> None:
        widths = (3, *settings.widths)
        self.groups = nnx.List(
            [Group(widths[n], widths[n + 1], depth, n > 0, rngs) for n, depth in enumerate(DEPTHS)]
        )
        float32(self)

    def __call__(self, a: Array, b: Array) -> Array:
        """Returns the distance between each pair of pictures, computed in float32."""
        shift, scale = jnp.array(SHIFT), jnp.array(SCALE)
        a, b, total = (a - shift) / scale, (b - shift) / scale, jnp.zeros(())
        for group in self.groups:
            a, b, distance = group(a, b)
            total = total + distance
        return total
