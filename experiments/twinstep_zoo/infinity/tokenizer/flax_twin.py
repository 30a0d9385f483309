"""Implements the tokenizer's training losses and discriminator in Flax NNX."""

import itertools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from twinstep import Batch, Carry, Knobs, Outputs
from twinstep_jax.collectives import all_sum
from twinstep_jax.layers import BatchNorm
from twinstep_zoo.infinity.tokenizer.definition import CRITIC, BitTokenizer, training_grids
from twinstep_zoo.infinity.tokenizer.flax_autoencoder import Autoencoder
from twinstep_zoo.infinity.tokenizer.flax_quantiser import quantise
from twinstep_zoo.layers.flax_losses import hinge, per_example
from twinstep_zoo.layers.flax_ops import float32, signed
from twinstep_zoo.lpips.flax_twin import Distance


class Stage(nnx.Module):
    def __init__(self, c_in: int, c_out: int, stride: int, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(c_in, c_out, (4, 4), stride, padding=1, use_bias=False, rngs=rngs)
        self.norm = BatchNorm(c_out, momentum=0.9)

    def __call__(self, x: Array) -> Array:
        return nnx.leaky_relu(self.norm(self.conv(x)), 0.2)


class PatchGan(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        widths = itertools.pairwise(width * m for m in (1, 2, 4, 8))
        self.conv_in = nnx.Conv(3, width, (4, 4), 2, padding=1, rngs=rngs)
        self.stages = nnx.List([Stage(*c, s, rngs) for c, s in zip(widths, (2, 2, 1), strict=True)])
        self.conv_out = nnx.Conv(8 * width, 1, (4, 4), padding=1, rngs=rngs)
        float32(self)

    def __call__(self, image: Array) -> Array:
        x = nnx.leaky_relu(self.conv_in(image), 0.2)
        for stage in self.stages:
            x = stage(x)
        return self.conv_out(x)


class TokenizerTwin(Autoencoder):
    """Computes the tokenizer's losses on a batch in which each row is a group of pictures.

    `image` is (batch, picture, height, width, channel).
    """

    def __init__(self, model: BitTokenizer, rngs: nnx.Rngs) -> None:
        super().__init__(model.tokenizer, rngs)
        self.critic = PatchGan(model.critic_width, rngs) if model.critic_width else None
        self.lpips = Distance(model.lpips, rngs) if model.lpips else None

    def __call__(self, batch: Batch, knobs: Knobs) -> Outputs:
        image, guess, aux = self._autoencode(batch)
        error = per_example(jnp.square(guess.clip(-1, 1) - image))
        terms = {"l1": per_example(jnp.abs(guess - image)), "aux": aux}
        if self.lpips is not None:
            terms["perceptual"] = self.lpips(image, guess)
        if self.critic is not None and CRITIC in knobs.active:
            terms["adversarial"] = -per_example(self.critic(guess))
        loss = sum(knobs[f"lambda_{name}"] * term for name, term in terms.items())
        found: Outputs = {"loss": loss, **terms, "psnr": -10 * jnp.log10(error / 4 + 1e-10)}
        outputs: Outputs = {name: _by_row(each, batch) for name, each in found.items()}
        return outputs | {"guess": Carry(guess.reshape(batch["image"].shape))}

    def criticise(self, batch: Batch, knobs: Knobs) -> Outputs:
        assert self.critic is not None
        weight = batch["weight"]
        real, fake = (self.critic(_ungrouped(batch[name])) for name in ("image", "guess"))
        means = jnp.stack([_by_row(real, batch), _by_row(fake, batch)])
        centres = all_sum((means * weight).sum(1)) / jnp.maximum(all_sum(weight.sum()), 1)
        drift = jnp.square(nnx.relu(jnp.abs(centres) - 0.1)).sum()
        loss = _by_row(hinge(real, fake), batch) / 2 + 0.05 * drift
        return {"loss": loss, "real": means[0], "fake": means[1]}

    def reconstruct(self, batch: Batch, knobs: Knobs) -> Outputs:
        image, guess, _ = self._autoencode(batch)
        return {"image": image, "guess": guess.clip(-1, 1)}

    def _autoencode(self, batch: Batch) -> tuple[Array, Array, Array]:
        image, group = _ungrouped(batch["image"]), batch["image"].shape[1]
        keep, weight = (batch[n].repeat(group, 0).astype(jnp.float32) for n in ("keep", "weight"))
        features = self.encoder(image)
        code, losses = quantise(features, training_grids(features.shape[1]), keep, weight)
        return image, self.decoder(code), (losses * keep).sum(1) / keep.sum(1)


def _ungrouped(images: Array) -> Array:
    return jax.lax.collapse(signed(images), 0, 2)


def _by_row(values: Array, batch: Batch) -> Array:
    return values.reshape(len(batch["weight"]), -1).mean(1)
