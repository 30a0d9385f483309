"""Implements T5's encoder in Flax NNX. It runs in float32, and has no dropout."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from twinstep_zoo.infinity.text.t5_weights import T5Shape


class Block(nnx.Module):
    def __init__(self, shape: T5Shape, rngs: nnx.Rngs) -> None:
        def linear(c_in: int, c_out: int) -> nnx.Linear:
            return nnx.Linear(c_in, c_out, use_bias=False, dtype=jnp.float32, rngs=rngs)

        self.heads, c, inner = shape.heads, shape.width, shape.heads * shape.head_size
        self.attention_norm = nnx.RMSNorm(c, epsilon=shape.eps, rngs=rngs)
        self.q, self.k, self.v = (linear(c, inner) for _ in range(3))
        self.o = linear(inner, c)
        self.ffn_norm = nnx.RMSNorm(c, epsilon=shape.eps, rngs=rngs)
        self.gate = linear(c, shape.hidden) if shape.gated else None
        self.wi, self.wo = linear(c, shape.hidden), linear(shape.hidden, c)

    def __call__(self, x: Array, bias: Array) -> Array:
        h, heads = self.attention_norm(x), (*x.shape[:2], self.heads, -1)
        q, k, v = (each(h).reshape(heads) for each in (self.q, self.k, self.v))
        mixed = jax.nn.dot_product_attention(q, k, v, bias, scale=1.0)
        x = x + self.o(jax.lax.collapse(mixed, 2))
        h = self.ffn_norm(x)
        if self.gate is None:
            return x + self.wo(nnx.relu(self.wi(h)))
        return x + self.wo(nnx.gelu(self.gate(h)) * self.wi(h))


class T5Encoder(nnx.Module):
    def __init__(self, shape: T5Shape, length: int, rngs: nnx.Rngs) -> None:
        self.shape, self.length = shape, length
        self.embed = nnx.Embed(shape.vocabulary, shape.width, rngs=rngs)
        self.position_bias = nnx.Embed(shape.buckets, shape.heads, rngs=rngs)
        self.blocks = nnx.List([Block(shape, rngs) for _ in range(shape.depth)])
        self.norm = nnx.RMSNorm(shape.width, epsilon=shape.eps, rngs=rngs)

    def __call__(self, tokens: Array, lengths: Array) -> Array:
        """Returns features as (caption, token, width), which are zero after each caption's end."""
        real = jnp.arange(tokens.shape[1]) < lengths[:, None]
        buckets = jnp.asarray(self.shape.relative_buckets(self.length))
        bias = self.position_bias(buckets).transpose(2, 0, 1)
        bias = jnp.where(real[:, None, None], bias, -jnp.inf)
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, bias)
        return jax.lax.stop_gradient(self.norm(x) * real[..., None])
