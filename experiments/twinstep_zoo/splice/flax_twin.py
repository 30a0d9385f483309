"""Implements the splice models in Flax NNX. Arrays are (batch, position, channel)."""

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import nnx

from twinstep import Batch, Knobs
from twinstep_jax.attention import attend
from twinstep_jax.layers import BatchNorm
from twinstep_zoo.layers.flax_ops import layer_norm
from twinstep_zoo.splice.definition import (
    BN_EPS,
    GROUP,
    LN_EPS,
    SpliceCnn,
    SpliceTransformer,
    Units,
)

Arrays = dict[str, jax.Array]


def conv(c_in: int, c_out: int, rngs: nnx.Rngs, size: int = 1, dilation: int = 1) -> nnx.Conv:
    padding = dilation * (size // 2)
    return nnx.Conv(c_in, c_out, size, padding=padding, kernel_dilation=dilation, rngs=rngs)


def norm(width: int, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return layer_norm(width, LN_EPS, rngs=rngs)


def dropout(rate: float, rngs: nnx.Rngs) -> nnx.Dropout:
    return nnx.Dropout(rate, rngs=rngs if rate else None)


def crop(x: jax.Array, context: int) -> jax.Array:
    return x[:, context // 2 : x.shape[1] - context // 2]


class Unit(nnx.Module):
    def __init__(self, width: int, size: int, dilation: int, variant: str, rngs: nnx.Rngs) -> None:
        self.rectifies = variant == "port"
        self.norm1 = BatchNorm(width, BN_EPS[variant])
        self.conv1 = conv(width, width, rngs, size, dilation)
        self.norm2 = BatchNorm(width, BN_EPS[variant])
        self.conv2 = conv(width, width, rngs, size, dilation)

    def __call__(self, h: jax.Array) -> jax.Array:
        branch = self.conv2(nnx.relu(self.norm2(self.conv1(nnx.relu(self.norm1(h))))))
        return h + (nnx.relu(branch) if self.rectifies else branch)


class Trunk(nnx.Module):
    def __init__(self, width: int, units: Units, variant: str, rngs: nnx.Rngs) -> None:
        self.skips_from_input = variant == "port"
        self.init_conv = conv(4, width, rngs)
        self.init_skip = conv(4 if self.skips_from_input else width, width, rngs)
        self.units = nnx.List([Unit(width, *unit, variant, rngs) for unit in units])
        self.skips = nnx.List([conv(width, width, rngs) for _ in units[::GROUP]])

    def __call__(self, x: jax.Array) -> jax.Array:
        h = self.init_conv(x)
        total = self.init_skip(x if self.skips_from_input else h)
        for number, unit in enumerate(self.units):
            h = unit(h)
            if (number + 1) % GROUP == 0 or number + 1 == len(self.units):
                total = total + self.skips[number // GROUP](h)
        return total


class Attention(nnx.Module):
    def __init__(self, settings: SpliceTransformer, rngs: nnx.Rngs) -> None:
        self.heads = settings.heads
        self.query, self.key, self.value, self.out = (
            nnx.Linear(settings.width, settings.width, rngs=rngs) for _ in range(4)
        )
        self.dropout = dropout(settings.dropout, rngs)

    def __call__(self, asking: jax.Array, z: jax.Array) -> jax.Array:
        q, k, v = (
            rearrange(each, "b n (h d) -> b n h d", h=self.heads)
            for each in (self.query(asking), self.key(z), self.value(z))
        )
        return self.out(rearrange(attend(q, k, v, dropout=self.dropout), "b n h d -> b n (h d)"))


class Block(nnx.Module):
    def __init__(self, settings: SpliceTransformer, cropped: int, rngs: nnx.Rngs) -> None:
        width, self.cropped = settings.width, cropped
        self.attention, self.ln1 = Attention(settings, rngs), norm(width, rngs)
        self.mlp_in = nnx.Linear(width, 4 * width, rngs=rngs)
        self.mlp_out = nnx.Linear(4 * width, width, rngs=rngs)
        self.dropout, self.ln2 = dropout(settings.dropout, rngs), norm(width, rngs)

    def __call__(self, z: jax.Array) -> jax.Array:
        asking = crop(z, self.cropped)
        z = self.ln1(asking + self.attention(asking, z))
        return self.ln2(z + self.dropout(self.mlp_out(nnx.gelu(self.mlp_in(z), approximate=True))))


class Classifier(nnx.Module):
    """Turns a subclass's `logits` into the loss and into class probabilities.

    An example has a one-hot `sequence` (window + context, 4) and one-hot `labels` (window, 3).
    """

    def logits(self, x: jax.Array) -> jax.Array:
        raise NotImplementedError

    def __call__(self, batch: Batch, knobs: Knobs) -> Arrays:
        logits = self.logits(batch["sequence"].astype(jnp.float32))
        return {"loss": -(batch["labels"] * nnx.log_softmax(logits)).sum(-1).mean(-1)}

    def classify(self, batch: Batch, knobs: Knobs) -> Arrays:
        logits = self.logits(batch["sequence"].astype(jnp.float32))
        given = {name: batch[name] for name in ("labels", "order") if name in batch}
        return {"logits": logits, "probabilities": nnx.softmax(logits)} | given


class Cnn(Classifier):
    def __init__(self, settings: SpliceCnn, rngs: nnx.Rngs) -> None:
        self.context = settings.context
        self.trunk = Trunk(settings.width, settings.units, settings.variant, rngs)
        self.head = conv(settings.width, 3, rngs)

    def logits(self, x: jax.Array) -> jax.Array:
        return self.head(crop(self.trunk(x), self.context)).astype(jnp.float32)


class Transformer(Classifier):
    def __init__(self, settings: SpliceTransformer, window: int, rngs: nnx.Rngs) -> None:
        width, context, self.window = settings.width, settings.context, window
        self.trunk = Trunk(width, settings.units, "port", rngs) if settings.units else None
        self.token_emb = nnx.Linear(width if settings.units else 4, width, rngs=rngs)
        self.pos_embedding = nnx.Param(jnp.zeros((1, window + context, width)))
        self.dropout = dropout(settings.dropout, rngs)
        crops = [context if settings.perceiver else 0] + [0] * (settings.blocks - 1)
        self.blocks = nnx.List([Block(settings, cropped, rngs) for cropped in crops])
        self.ln, self.head = norm(width, rngs), nnx.Linear(width, 3, rngs=rngs)

    def logits(self, x: jax.Array) -> jax.Array:
        x = x if self.trunk is None else self.trunk(x)
        z = self.dropout(self.token_emb(x) + self.pos_embedding[...])
        for block in self.blocks:
            z = block(z)
        return self.head(self.ln(crop(z, z.shape[1] - self.window))).astype(jnp.float32)
