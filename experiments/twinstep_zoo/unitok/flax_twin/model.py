"""Defines the tokenizer, with the losses of its main update and of the discriminator's."""

import functools

import jax.numpy as jnp
from einops import rearrange, repeat
from flax import nnx
from jax import Array

from twinstep import Batch, Carry, Knobs, Outputs
from twinstep_jax.gradients import probe, weight_gradient_norms
from twinstep_zoo.layers.flax_losses import contrastive, hinge, per_example
from twinstep_zoo.layers.flax_ops import layer_norm, signed, unit
from twinstep_zoo.lpips.flax_twin import Distance
from twinstep_zoo.unitok.flax_twin.augmentation import augment, fit_patches
from twinstep_zoo.unitok.flax_twin.discriminator import Dino, Head
from twinstep_zoo.unitok.flax_twin.quantizer import Projection, Quantizer
from twinstep_zoo.unitok.flax_twin.towers import Decoder, Encoder, TextEncoder
from twinstep_zoo.unitok.settings import ADAPTIVE_RANGE, DISC, Settings


class Tokenizer(nnx.Module):
    def __init__(self, settings: Settings, rngs: nnx.Rngs) -> None:
        self.settings, width = settings, settings.widths[2]
        self.deterministic = False  # Flax's `train()` and `eval()` set this.
        self.encoder = Encoder(settings, rngs)
        self.quant_proj = Projection(width, settings.code_width, rngs)
        self.quantizer = Quantizer(settings)
        self.post_quant_proj = Projection(settings.code_width, width, rngs)
        self.decoder, self.text_encoder = Decoder(settings, rngs), TextEncoder(settings, rngs)
        self.fc_norm = layer_norm(width, rngs=rngs)
        self.projection = nnx.Linear(width, settings.embed_dim, rngs=rngs)
        self.logit_scale = nnx.Param(jnp.zeros(1))
        if settings.lpips:
            self.lpips = Distance(settings.lpips, rngs)
        if critic := settings.discriminator:
            self.dino = Dino(critic, rngs)
            self.disc = nnx.List([Head(critic, rngs) for _ in critic.taps])

    def __call__(self, batch: Batch, knobs: Knobs) -> Outputs:
        weights, scale = self.settings.losses, jnp.exp(self.logit_scale[0])
        tokens, indices, vq = self.tokenise(batch)
        images, texts = self.image_features(tokens), self.text_encoder(batch["text"])
        clip = contrastive(scale * images, texts, batch["weight"])
        results = {"vq": vq, "clip_loss": clip, "logit_scale": scale}
        if not self.deterministic:
            results["usage"] = self.quantizer.track(indices, batch["weight"])
        results |= self._reconstruction(tokens, batch, knobs)
        return results | {"loss": results["loss"] + weights.vq * vq + weights.clip * clip}

    def criticise(self, batch: Batch, knobs: Knobs) -> Outputs:
        """Returns the discriminator's loss, on reconstructions from before the main update."""
        real, fake = signed(self._decoded(batch["image"])), batch["fake"]
        draws, views = (
            rearrange(self._decoded(batch[key])[:, 1:], "b call k -> (b call) k")
            for key in ("augment", "views")
        )
        blur = repeat(knobs["blur"] * jnp.array([1, 1, 0, 0]), "call -> (b call)", b=len(real))
        # An example's four calls stay together, and so on its device.
        images = rearrange([real, fake, real, fake], "call b ... -> (b call) ...")
        logits = self._disc_logits(images, draws, views, blur)
        of_real, of_fake, sharp_real, sharp_fake = rearrange(logits, "(b c) n -> c b n", c=4)
        changes = (sharp_real - of_real) ** 2 + (sharp_fake - of_fake) ** 2
        results = {
            "hinge": hinge(of_real, of_fake),
            "bcr": self.settings.losses.consistency * per_example(changes),
            "real_accuracy": per_example(of_real > 0),
            "fake_accuracy": per_example(of_fake < 0),
        }
        return self._for_all(results | {"loss": results["hinge"] + results["bcr"]}, batch)

    def tokenise(self, batch: Batch) -> tuple[Array, Array, Array]:
        """Returns the decoder's input, the code indices and the quantiser's loss."""
        paths = batch["paths"][:, 0] if "paths" in batch else None
        latents = self.quant_proj(self.encoder(signed(batch["image"]), paths))
        quantised, indices, loss = self.quantizer(latents, batch.get("indices"))
        return self.post_quant_proj(quantised), indices, loss

    def image_features(self, tokens: Array) -> Array:
        return unit(self.projection(self.fc_norm(tokens.mean((1, 2)))).astype(jnp.float32))

    def discriminate(self, image: Array, views: Array) -> Array:
        assert self.settings.discriminator
        image = fit_patches(image, views, self.settings.discriminator.patch)
        taps = zip(self.disc, self.dino(image), strict=True)
        return jnp.concatenate([head(tokens) for head, tokens in taps], 1)

    def encode(self, batch: Batch, knobs: Knobs) -> Outputs:
        return {"indices": self.tokenise(batch)[1]}

    def decode(self, batch: Batch, knobs: Knobs) -> Outputs:
        tokens = self.post_quant_proj(self.quantizer.look_up(batch["indices"]))
        return {"image": self.decoder(tokens)[0].clip(-1, 1)}

    def embed_image(self, batch: Batch, knobs: Knobs) -> Outputs:
        tokens, indices, _ = self.tokenise(batch)
        return {"indices": indices, "image_features": self.image_features(tokens)}

    def embed_text(self, batch: Batch, knobs: Knobs) -> Outputs:
        return batch | {"text_features": self.text_encoder(batch["text"])}

    def classify(self, batch: Batch, knobs: Knobs) -> Outputs:
        features = self.image_features(self.tokenise(batch)[0])
        return {"image_features": features, "label": batch["label"], "weight": batch["weight"]}

    def describe(self, batch: Batch, knobs: Knobs) -> Outputs:
        """Returns the pictures, reconstructions, codes and features that the evaluators read."""
        tokens, indices, _ = self.tokenise(batch)
        return {
            "image": signed(batch["image"]),
            "reconstruction": self.decoder(tokens)[0].clip(-1, 1),
            "indices": indices,
            "image_features": self.image_features(tokens),
            "text_features": self.text_encoder(batch["text"]),
            **{key: batch[key] for key in ("text", "weight")},
        }

    def _reconstruction(self, tokens: Array, batch: Batch, knobs: Knobs) -> Outputs:
        paths = self._decoded(batch["paths"])[:, 1] if "paths" in batch else None
        fake, hidden = self.decoder(self._decoded(tokens), paths)
        distances = functools.partial(Tokenizer._distances, real=self._decoded(batch["image"]))
        if self.deterministic or DISC not in knobs.active:
            return self._for_all(distances(self, fake), batch)

        fooling = functools.partial(Tokenizer._fooling, batch=batch, blur=knobs["blur"])
        (results, slope), (fooled, gan_slope) = probe(self, fake, [distances, fooling])
        gan_weight = self.settings.losses.gan * knobs["gan_ramp"]
        extras: Outputs = {"fake": Carry(fake)}
        if self.settings.losses.adaptive:
            weight = self._decoded(batch["weight"])[:, None, None, None]
            share = weight / weight.sum().clip(1e-12)
            last = self.decoder.up_conv4.conv2
            norms = weight_gradient_norms(last, hidden, [slope * share, gan_slope * share])
            extras["adaptive"] = adaptive = (norms[0] / (norms[1] + 1e-6)).clip(*ADAPTIVE_RANGE)
            gan_weight = gan_weight * adaptive
        results |= {"gan_g": fooled["loss"], "loss": results["loss"] + gan_weight * fooled["loss"]}
        return self._for_all(results, batch) | extras | {"gan_weight": gan_weight}

    def _distances(self, fake: Array, real: Array) -> Outputs:
        weights, real = self.settings.losses, signed(real)
        results = {"l1": per_example(jnp.abs(fake - real)), "l2": per_example((fake - real) ** 2)}
        if self.settings.lpips:
            results["lpips"] = self.lpips(fake, real)
        nll = sum(getattr(weights, name) * each for name, each in results.items())
        error = per_example((fake.clip(-1, 1) - real) ** 2).clip(1e-10)
        return results | {"nll": nll, "psnr": 10 * jnp.log10(4 / error), "loss": nll}

    def _fooling(self, fake: Array, batch: Batch, blur: Array) -> Outputs:
        """Returns the generator's adversarial loss."""
        draws, views = (self._decoded(batch[key])[:, 0] for key in ("augment", "views"))
        return {
            "loss": -per_example(self._disc_logits(fake, draws, views, jnp.full(len(fake), blur)))
        }

    def _disc_logits(self, image: Array, draws: Array, views: Array, blur: Array) -> Array:
        return self.discriminate(augment(image, draws, blur), views)

    def _decoded(self, rows: Array) -> Array:
        """Returns the rows of the examples that `model.decoded` selects for decoding."""
        first, group = self.settings.decoded_among(len(rows), not self.deterministic)
        return rows.reshape(-1, group, *rows.shape[1:])[:, :first].reshape(-1, *rows.shape[1:])

    def _for_all(self, results: Outputs, batch: Batch) -> Outputs:
        """Expands the decoded rows' values to the whole batch.

        The other rows get zeros, and the values are scaled up so that the batch's mean equals the
        mean over the decoded rows.
        """
        first, group = self.settings.decoded_among(len(batch["weight"]), not self.deterministic)
        if first == group:
            return results
        scaled = {name: each.reshape(-1, first) * group / first for name, each in results.items()}
        return {
            name: jnp.pad(each, [(0, 0), (0, group - first)]).ravel()
            for name, each in scaled.items()
        }
