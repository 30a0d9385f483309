"""Implements the VAE encoder in Flax NNX. Feature maps are (batch, height, width, channel)."""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import nnx

from twinstep.weights import Tensors
from twinstep_jax.attention import attend
from twinstep_jax.modules import filled
from twinstep_zoo.layers.flax_ops import group_norm
from twinstep_zoo.layers.flax_residual import Residual
from twinstep_zoo.vae.source import EPS, VaeShape


def norm(channels: int, shape: VaeShape, rngs: nnx.Rngs) -> nnx.GroupNorm:
    return group_norm(channels, shape.norm_num_groups, EPS, rngs=rngs)


class Resnet(Residual):
    def __init__(self, c_in: int, c_out: int, shape: VaeShape, rngs: nnx.Rngs) -> None:
        super().__init__(c_in, c_out, shape.norm_num_groups, EPS, "conv_shortcut", rngs)


class Downsample(nnx.Module):
    def __init__(self, c: int, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(c, c, (3, 3), 2, padding=[(0, 1), (0, 1)], rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.conv(x)


class Level(nnx.Module):
    def __init__(self, c_in: int, c_out: int, last: bool, shape: VaeShape, rngs: nnx.Rngs) -> None:
        widths = [c_in] + [c_out] * (shape.layers_per_block - 1)
        self.resnets = nnx.List([Resnet(width, c_out, shape, rngs) for width in widths])
        self.downsamplers = nnx.List([] if last else [Downsample(c_out, rngs)])

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in (*self.resnets, *self.downsamplers):
            x = layer(x)
        return x


class Attention(nnx.Module):
    def __init__(self, c: int, shape: VaeShape, rngs: nnx.Rngs) -> None:
        self.group_norm = norm(c, shape, rngs)
        self.to_q, self.to_k, self.to_v = (nnx.Linear(c, c, rngs=rngs) for _ in range(3))
        self.to_out = nnx.Sequential(nnx.Linear(c, c, rngs=rngs))

    def __call__(self, x: jax.Array) -> jax.Array:
        tokens = rearrange(self.group_norm(x), "b h w c -> b (h w) 1 c")
        mixed = attend(self.to_q(tokens), self.to_k(tokens), self.to_v(tokens))
        return x + rearrange(self.to_out(mixed), "b (h w) 1 c -> b h w c", h=x.shape[1])


class Middle(nnx.Module):
    def __init__(self, c: int, shape: VaeShape, rngs: nnx.Rngs) -> None:
        self.resnets = nnx.List([Resnet(c, c, shape, rngs) for _ in range(2)])
        self.attentions = nnx.List([Attention(c, shape, rngs)])

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.resnets[1](self.attentions[0](self.resnets[0](x)))


class Encoder(nnx.Module):
    def __init__(self, shape: VaeShape, rngs: nnx.Rngs) -> None:
        widths = shape.block_out_channels
        pairs = enumerate(itertools.pairwise((widths[0], *widths)), 1)
        self.conv_in = nnx.Conv(shape.in_channels, widths[0], (3, 3), rngs=rngs)
        self.down_blocks = nnx.List(
            [Level(*pair, n == len(widths), shape, rngs) for n, pair in pairs]
        )
        self.mid_block = Middle(widths[-1], shape, rngs)
        self.conv_norm_out = norm(widths[-1], shape, rngs)
        self.conv_out = nnx.Conv(widths[-1], 2 * shape.latent_channels, (3, 3), rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.conv_in(x)
        for level in self.down_blocks:
            x = level(x)
        return self.conv_out(nnx.silu(self.conv_norm_out(self.mid_block(x))))


class VaeEncoder(nnx.Module):
    def __init__(self, shape: VaeShape, rngs: nnx.Rngs) -> None:
        moments = 2 * shape.latent_channels
        self.encoder, self.quant_conv = (
            Encoder(shape, rngs),
            nnx.Conv(moments, moments, (1, 1), rngs=rngs),
        )

    def __call__(self, image: jax.Array, noise: jax.Array | float) -> jax.Array:
        """Returns a posterior sample for an image in [−1, 1]. A `noise` of 0 gives the mean."""
        moments = self.quant_conv(self.encoder(image)).astype(jnp.float32)
        mean, log_variance = jnp.split(moments, 2, axis=-1)
        return mean + jnp.exp(0.5 * jnp.clip(log_variance, -30, 20)) * noise


def sampler(shape: VaeShape, weights: Tensors) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Returns the encoder as a function of NumPy images and noise, which runs on one device."""
    graph, state = nnx.split(filled(functools.partial(VaeEncoder, shape), weights))
    encode = jax.jit(lambda state, image, noise: nnx.merge(graph, state)(image, noise))
    return lambda image, noise: np.asarray(encode(state, image, noise))
