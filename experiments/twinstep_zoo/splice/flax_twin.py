"""Implements the splice models in Flax NNX. Arrays are (batch, position, channel)."""

import copy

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


def unpadded(layer: nnx.Conv, x: jax.Array) -> jax.Array:
    """Applies a convolution only where its kernel lies wholly inside `x`."""
    layer = copy.copy(layer)
    layer.padding = 0
    return layer(x)


def flanked(patches: jax.Array, h: jax.Array, bounds: jax.Array, have: int, want: int) -> jax.Array:
    """Widens the margins around `bounds` from `have` to `want` positions, which come from `h`."""
    offsets = jnp.arange(have, want)
    at = jnp.concatenate([bounds[..., :1] - 1 - offsets[::-1], bounds[..., 1:] + offsets], -1)
    flanks = jax.vmap(lambda rows, at: rows.take(at, 0, mode="clip"))(h, at)
    left, right = jnp.split(rearrange(flanks, "b k n c -> (b k) n c"), 2, 1)
    return jnp.concatenate([left, patches, right], 1)


class Unit(nnx.Module):
    def __init__(self, width: int, size: int, dilation: int, variant: str, rngs: nnx.Rngs) -> None:
        self.rectifies, self.reach = variant == "port", dilation * (size - 1)
        self.norm1 = BatchNorm(width, BN_EPS[variant])
        self.conv1 = conv(width, width, rngs, size, dilation)
        self.norm2 = BatchNorm(width, BN_EPS[variant])
        self.conv2 = conv(width, width, rngs, size, dilation)

    def __call__(self, h: jax.Array, trims: bool = False) -> jax.Array:
        """Applies the unit. With `trims`, it pads nothing, and loses `reach` positions a side."""
        branch = h
        for normalise, layer in ((self.norm1, self.conv1), (self.norm2, self.conv2)):
            branch = nnx.relu(normalise(branch))
            branch = unpadded(layer, branch) if trims else layer(branch)
        h = crop(h, 2 * self.reach) if trims else h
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
            if self._has_skip(number):
                total = total + self.skips[number // GROUP](h)
        return total

    def patched(
        self, x: jax.Array, patches: jax.Array, bounds: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the features of `x` without its context, and those of edited copies of it.

        Patch k of an example replaces the positions `bounds[k]`, which count from the end of the
        context, and may be of another length. Only its own positions' features are returned.

        No layer computes a position that cannot reach an output, and what a patch cannot have
        changed is taken from `x`. So the results are those of whole passes, at less cost.
        """
        flank, margin = sum(unit.reach for unit in self.units), 0
        h, p = self.init_conv(x), self.init_conv(patches)
        total = self.init_skip(crop(x if self.skips_from_input else h, 2 * flank))
        patched = self.init_skip(patches if self.skips_from_input else p)
        for number, unit in enumerate(self.units):
            wanted = min(margin + 2 * unit.reach, flank)
            if wanted > margin:
                p = flanked(p, h, bounds + flank, margin, wanted)
            h, p = unit(h, trims=True), unit(p, trims=True)
            flank, margin = flank - unit.reach, wanted - unit.reach
            if self._has_skip(number):
                skip = self.skips[number // GROUP]
                total, patched = (
                    total + skip(crop(h, 2 * flank)),
                    patched + skip(crop(p, 2 * margin)),
                )
        return total, patched

    def _has_skip(self, number: int) -> bool:
        return (number + 1) % GROUP == 0 or number + 1 == len(self.units)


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

    def compare(self, batch: Batch, knobs: Knobs) -> Arrays:
        """Returns the probabilities along `sequence`, and along each of its `patches`."""
        x, patches = (batch[name].astype(jnp.float32) for name in ("sequence", "patches"))
        features = self.trunk.patched(
            x, rearrange(patches, "b k n c -> (b k) n c"), batch["bounds"]
        )
        reference, patched = (nnx.softmax(self.head(h).astype(jnp.float32)) for h in features)
        return {
            "reference": reference,
            "patched": rearrange(patched, "(b k) n c -> b k n c", b=len(x)),
        }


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
