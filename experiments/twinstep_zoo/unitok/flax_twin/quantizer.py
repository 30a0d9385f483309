"""Maps tokens to codes and back, entirely in float32."""

import jax.numpy as jnp
from einops import rearrange, reduce
from flax import nnx
from jax import Array
from jax.lax import stop_gradient

from twinstep_zoo.layers.flax_losses import per_example
from twinstep_zoo.layers.flax_ops import float32, layer_norm, self_attend, unit
from twinstep_zoo.unitok.flax_twin.blocks import GeGLU
from twinstep_zoo.unitok.settings import USED_ABOVE, Settings


class ResizingAttention(nnx.Module):
    """Applies self-attention that changes the width from `c_in` to `c_out`.

    Each head has the smaller of the two widths, and the heads together have the larger. To reduce
    the width, the heads are averaged.
    """

    def __init__(self, c_in: int, c_out: int, rngs: nnx.Rngs) -> None:
        wide, self.c_out = max(c_in, c_out), c_out
        self.heads = wide // min(c_in, c_out)
        self.qkv = nnx.Linear(c_in, 3 * wide, use_bias=False, rngs=rngs)
        self.proj = nnx.Linear(c_out, c_out, rngs=rngs)
        self.q_bias, self.v_bias = nnx.Param(jnp.zeros(wide)), nnx.Param(jnp.zeros(wide))

    def __call__(self, x: Array) -> Array:
        bias = jnp.concatenate([self.q_bias[...], jnp.zeros(self.q_bias.shape), self.v_bias[...]])
        joined = self_attend(self.qkv(x) + bias, self.heads)
        return self.proj(reduce(joined, "b n (averaged c) -> b n c", "mean", c=self.c_out))


class Projection(nnx.Module):
    def __init__(self, c_in: int, c_out: int, rngs: nnx.Rngs) -> None:
        self.norm1, self.attn = (
            layer_norm(c_in, 1e-5, rngs=rngs),
            ResizingAttention(c_in, c_out, rngs),
        )
        self.norm3, self.proj = (
            layer_norm(c_in, 1e-5, rngs=rngs),
            nnx.Linear(c_in, c_out, rngs=rngs),
        )
        self.norm2, self.mlp = layer_norm(c_out, 1e-5, rngs=rngs), GeGLU(c_out, rngs)
        float32(self)

    def __call__(self, maps: Array) -> Array:
        x = rearrange(maps, "b h w c -> b (h w) c")
        x = self.proj(self.norm3(x)) + self.attn(self.norm1(x))
        return (x + self.mlp(self.norm2(x))).reshape(*maps.shape[:3], -1)


class Quantizer(nnx.Module):
    """Quantises each part of a latent with its own codebook.

    Indices are (batch, codebook, row, column).
    """

    def __init__(self, settings: Settings) -> None:
        self.books, self.codes = settings.codebooks, settings.codes
        self.commitment, chunk = settings.losses.commitment, settings.code_width // self.books
        self.codebooks = nnx.Param(jnp.zeros((self.books, self.codes, chunk)))
        self.usage = nnx.BatchStat(jnp.zeros((self.books, self.codes)))
        self.updates = nnx.BatchStat(jnp.zeros(1))

    def __call__(self, latents: Array, indices: Array | None = None) -> tuple[Array, ...]:
        """Returns the quantised latents, their indices and the loss.

        If `indices` are given, they are used instead of the nearest codes.
        """
        chunks = unit(latents.reshape(*latents.shape[:3], self.books, -1))
        if indices is None:
            table = unit(self.codebooks[...])
            indices = jnp.einsum("bhwjd,jkd->bjhwk", chunks, table, precision="highest").argmax(-1)
        z, rows = chunks.reshape(latents.shape), self.look_up(indices)
        loss = self.commitment * (z - stop_gradient(rows)) ** 2 + (stop_gradient(z) - rows) ** 2
        return z + stop_gradient(rows - z), indices, per_example(loss)

    def look_up(self, indices: Array) -> Array:
        rows = unit(self.codebooks[...])[self._book_of_each(), indices]
        return rearrange(rows, "b j h w d -> b h w (j d)")

    def track(self, indices: Array, weight: Array) -> Array:
        """Updates the running code frequencies, and returns the share of codes that are in use.

        Both are measured on the global batch.
        """
        counts = jnp.zeros((self.books, self.codes))
        counts = counts.at[self._book_of_each(), indices].add(weight[:, None, None, None])
        shares = counts / jnp.maximum(counts.sum(1, keepdims=True), 1e-12)
        momentum = jnp.where(self.updates[...] < 100, 0.9, 0.99) * (self.updates[...] > 0)
        self.usage[...] += (1 - momentum) * (shares - self.usage[...])
        self.updates[...] += 1
        return (shares > USED_ABOVE / self.codes).mean()

    def _book_of_each(self) -> Array:
        return jnp.arange(self.books)[:, None, None]
