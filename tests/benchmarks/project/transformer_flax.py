"""A language model of Flax's stock layers, with its blocks in a list or under a scan."""

import optax
from flax import nnx


class Block(nnx.Module):
    def __init__(self, width, rngs):
        self.norm1, self.norm2 = (nnx.LayerNorm(width, rngs=rngs) for _ in range(2))
        self.attention = nnx.MultiHeadAttention(4, width, decode=False, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x, mask):
        x = x + self.attention(self.norm1(x), mask=mask)
        return x + self.down(nnx.gelu(self.up(self.norm2(x))))


class Transformer(nnx.Module):
    def __init__(self, vocabulary, width, depth, rngs):
        self.embed = nnx.Embed(vocabulary, width, rngs=rngs)
        self.blocks = self.make_blocks(width, depth, rngs)
        self.head = nnx.Linear(width, vocabulary, rngs=rngs)

    def make_blocks(self, width, depth, rngs):
        return nnx.List([Block(width, rngs) for _ in range(depth)])

    def apply_blocks(self, x, mask):
        for block in self.blocks:
            x = block(x, mask)
        return x

    def __call__(self, batch, knobs):
        tokens = batch["tokens"]
        x = self.apply_blocks(self.embed(tokens), nnx.make_causal_mask(tokens))
        losses = optax.softmax_cross_entropy_with_integer_labels(
            self.head(x[:, :-1]), tokens[:, 1:]
        )
        return {"loss": losses.mean(1)}


class Scanned(Transformer):
    def make_blocks(self, width, depth, rngs):
        return nnx.vmap(lambda rngs: Block(width, rngs))(rngs.fork(split=depth))

    def apply_blocks(self, x, mask):
        each = nnx.scan(lambda x, block: block(x, mask), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return each(x, self.blocks)
