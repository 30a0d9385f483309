"""Defines the discriminator: a frozen DINOv2, and the trainable heads that read its tokens."""

import math

import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax import Array

from twinstep_zoo.layers.flax_ops import layer_norm
from twinstep_zoo.unitok.dino import MEAN, STD, position_resampling
from twinstep_zoo.unitok.flax_twin.blocks import Block, Mlp
from twinstep_zoo.unitok.settings import Discriminator


class Dino(nnx.Module):
    def __init__(self, settings: Discriminator, rngs: nnx.Rngs) -> None:
        self.taps, self.grid, width = settings.taps, settings.grid, settings.width
        patch = settings.patch, settings.patch
        self.patch_embed = nnx.Conv(3, width, patch, patch, padding="VALID", rngs=rngs)
        self.cls_token = nnx.Param(jnp.zeros((1, 1, width)))
        self.pos_embed = nnx.Param(jnp.zeros((1, 1 + self.grid**2, width)))
        self.blocks = nnx.List(
            [Block(width, settings.heads, Mlp, rngs, gains=True) for _ in range(settings.depth)]
        )
        # The heads use neither of these, but both are part of the published network.
        self.mask_token, self.norm = nnx.Param(jnp.zeros((1, width))), layer_norm(width, rngs=rngs)

    def __call__(self, image: Array) -> list[Array]:
        """Returns the tokens after each tapped block, class token first, for images in [−1, 1]."""
        maps = self.patch_embed(((image + 1) / 2 - jnp.array(MEAN)) / jnp.array(STD))
        patches = rearrange(maps + self._positions(*maps.shape[1:3]), "b h w c -> b (h w) c")
        first = (self.cls_token[...] + self.pos_embed[:, :1]).repeat(len(image), 0)
        x, tapped = jnp.concatenate([first, patches], 1), []
        for block in self.blocks:
            tapped.append(x := block(x))
        return [tapped[number] for number in self.taps]

    def _positions(self, height: int, width: int) -> Array:
        stored = self.pos_embed[0, 1:].reshape(self.grid, self.grid, -1)
        rows, columns = position_resampling(self.grid, height, width)
        return jnp.einsum("yi,ijc,xj->yxc", rows, stored, columns)


class Unit(nnx.Module):
    def __init__(self, settings: Discriminator, kernel: int, rngs: nnx.Rngs) -> None:
        width = settings.width
        self.conv = nnx.Conv(width, width, kernel, padding="CIRCULAR", rngs=rngs)
        self.norm = nnx.GroupNorm(
            width, settings.groups, epsilon=1e-6, use_fast_variance=False, rngs=rngs
        )

    def __call__(self, x: Array) -> Array:
        return nnx.leaky_relu(self.norm(self.conv(x)), 0.2)


class Head(nnx.Module):
    def __init__(self, settings: Discriminator, rngs: nnx.Rngs) -> None:
        self.stem, self.body = Unit(settings, 1, rngs), Unit(settings, settings.kernel, rngs)
        self.logit = nnx.Conv(settings.width, 1, 1, rngs=rngs)

    def __call__(self, tokens: Array) -> Array:
        """Returns a logit for each patch."""
        x = self.stem(tokens[:, 1:] + tokens[:, :1])
        return self.logit((x + self.body(x)) / math.sqrt(2))[..., 0].astype(jnp.float32)
