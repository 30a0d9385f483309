"""A transformer as Flax's users write it, with no thought of sharding."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

WORDS, LENGTH, WIDTH = 256, 16, 64


class Tokens:
    def __init__(self, split):
        self.rows = np.random.default_rng(split == "train").integers(WORDS, size=(256, LENGTH + 1))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"tokens": self.rows[index]}


class Block(nnx.Module):
    def __init__(self, rngs):
        self.first, self.second = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, WIDTH, decode=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        x = x + self.attention(self.first(x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.down(nnx.gelu(self.up(self.second(x))))


class Transformer(nnx.Module):
    def __init__(self, rngs, scanned=False, depth=2):
        self.embed = nnx.Embed(WORDS, WIDTH, rngs=rngs)
        self.places = nnx.Param(jnp.zeros((LENGTH, WIDTH)))
        self.scanned = scanned
        if scanned:
            keys = jax.random.split(rngs(), depth)
            self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(keys)
        else:
            self.blocks = nnx.List([Block(rngs) for _ in range(depth)])

    def __call__(self, batch, knobs):
        x = self.embed(batch["tokens"][:, :-1]) + self.places
        if self.scanned:
            step = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
            x = step(x, self.blocks)
        else:
            for block in self.blocks:
                x = block(x)
        chances = nnx.log_softmax(self.embed.attend(x))
        return {"loss": -jnp.take_along_axis(chances, batch["tokens"][:, 1:, None], 2).mean((1, 2))}
