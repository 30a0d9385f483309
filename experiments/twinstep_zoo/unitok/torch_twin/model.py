"""Defines the tokenizer, with the losses of its main update and of the discriminator's."""

import functools

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from twinstep import Batch, Carry, Knobs, Outputs
from twinstep_lightning.collectives import all_sum
from twinstep_lightning.gradients import probe, weight_gradient_norms
from twinstep_zoo.layers.torch_losses import contrastive, hinge, per_example
from twinstep_zoo.layers.torch_ops import float32, layer_norm, signed, unit
from twinstep_zoo.lpips.torch_twin import Distance
from twinstep_zoo.unitok.settings import ADAPTIVE_RANGE, DISC, Settings
from twinstep_zoo.unitok.torch_twin.augmentation import augment, fit_patches
from twinstep_zoo.unitok.torch_twin.discriminator import Dino, Head
from twinstep_zoo.unitok.torch_twin.quantizer import Projection, Quantizer
from twinstep_zoo.unitok.torch_twin.towers import Decoder, Encoder, TextEncoder


class Tokenizer(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings, width = settings, settings.widths[2]
        self.encoder, self.quant_proj = Encoder(settings), Projection(width, settings.code_width)
        self.quantizer = Quantizer(settings)
        self.post_quant_proj = Projection(settings.code_width, width)
        self.decoder, self.text_encoder = Decoder(settings), TextEncoder(settings)
        self.fc_norm, self.projection = layer_norm(width), nn.Linear(width, settings.embed_dim)
        self.logit_scale = nn.Parameter(torch.zeros(1))
        if settings.lpips:
            self.lpips = Distance(settings.lpips)
        if critic := settings.discriminator:
            self.dino, self.disc = Dino(critic), nn.ModuleList(Head(critic) for _ in critic.taps)

    def forward(self, batch: Batch, knobs: Knobs) -> Outputs:
        weights, scale = self.settings.losses, self.logit_scale[0].exp()
        tokens, indices, vq = self.tokenise(batch)
        images, texts = self.image_features(tokens), self.text_encoder(batch["text"])
        clip = contrastive(scale * images, texts, batch["weight"])
        results = {"vq": vq, "clip_loss": clip, "logit_scale": scale}
        if self.training:
            results["usage"] = self.quantizer.track(indices, batch["weight"])
        results |= self._reconstruction(tokens, batch, knobs)
        return results | {"loss": results["loss"] + weights.vq * vq + weights.clip * clip}

    def criticise(self, batch: Batch, knobs: Knobs) -> Outputs:
        """Returns the discriminator's loss, on reconstructions from before the main update."""
        real, fake = signed(self._decoded(batch["image"])), batch["fake"]
        draws, views = (
            rearrange(self._decoded(batch[key])[:, 1:], "b call k -> (call b) k")
            for key in ("augment", "views")
        )
        blur = F.pad(knobs["blur"].expand(2 * len(real)), (0, 2 * len(real)))
        logits = self._disc_logits(torch.cat([real, fake, real, fake]), draws, views, blur)
        of_real, of_fake, sharp_real, sharp_fake = logits.chunk(4)
        changes = (sharp_real - of_real).square() + (sharp_fake - of_fake).square()
        results = {
            "hinge": hinge(of_real, of_fake),
            "bcr": self.settings.losses.consistency * per_example(changes),
            "real_accuracy": per_example(of_real > 0),
            "fake_accuracy": per_example(of_fake < 0),
        }
        return self._for_all(results | {"loss": results["hinge"] + results["bcr"]}, batch)

    def tokenise(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the decoder's input, the code indices and the quantiser's loss."""
        paths = batch["paths"][:, 0] if "paths" in batch else None
        latents = self.quant_proj(self.encoder(signed(batch["image"]), paths))
        quantised, indices, loss = self.quantizer(latents, batch.get("indices"))
        return self.post_quant_proj(quantised), indices, loss

    def image_features(self, tokens: Tensor) -> Tensor:
        return unit(self.projection(self.fc_norm(tokens.mean((1, 2)))).float())

    def discriminate(self, image: Tensor, views: Tensor) -> Tensor:
        assert self.settings.discriminator
        with float32(image):
            image = fit_patches(image, views, self.settings.discriminator.patch)
        taps = zip(self.disc, self.dino(image), strict=True)
        return torch.cat([head(tokens) for head, tokens in taps], 1)

    def encode(self, batch: Batch, knobs: Knobs) -> Outputs:
        return {"indices": self.tokenise(batch)[1]}

    def decode(self, batch: Batch, knobs: Knobs) -> Outputs:
        tokens = self.post_quant_proj(self.quantizer.look_up(batch["indices"]))
        return {"image": self.decoder(tokens)[0].clamp(-1, 1)}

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
            "reconstruction": self.decoder(tokens)[0].clamp(-1, 1),
            "indices": indices,
            "image_features": self.image_features(tokens),
            "text_features": self.text_encoder(batch["text"]),
            **{key: batch[key] for key in ("text", "weight")},
        }

    def _reconstruction(self, tokens: Tensor, batch: Batch, knobs: Knobs) -> Outputs:
        paths = self._decoded(batch["paths"])[:, 1] if "paths" in batch else None
        fake, hidden = self.decoder(self._decoded(tokens), paths)
        distances = functools.partial(Tokenizer._distances, real=self._decoded(batch["image"]))
        if not (self.training and DISC in knobs.active):
            return self._for_all(distances(self, fake), batch)

        fooling = functools.partial(Tokenizer._fooling, batch=batch, blur=knobs["blur"])
        (results, slope), (fooled, gan_slope) = probe(self, fake, [distances, fooling])
        gan_weight = self.settings.losses.gan * knobs["gan_ramp"]
        extras: Outputs = {"fake": Carry(fake)}
        if self.settings.losses.adaptive:
            weight = self._decoded(batch["weight"])[:, None, None, None]
            share = weight / all_sum(weight.sum()).clamp(min=1e-12)
            last = self.decoder.up_conv4.conv2
            norms = weight_gradient_norms(last, hidden, [slope * share, gan_slope * share])
            extras["adaptive"] = adaptive = (norms[0] / (norms[1] + 1e-6)).clamp(*ADAPTIVE_RANGE)
            gan_weight = gan_weight * adaptive
        results |= {"gan_g": fooled["loss"], "loss": results["loss"] + gan_weight * fooled["loss"]}
        return self._for_all(results, batch) | extras | {"gan_weight": gan_weight}

    def _distances(self, fake: Tensor, real: Tensor) -> Outputs:
        weights, real = self.settings.losses, signed(real)
        results = {"l1": per_example((fake - real).abs()), "l2": per_example((fake - real) ** 2)}
        if self.settings.lpips:
            results["lpips"] = self.lpips(fake.movedim(3, 1), real.movedim(3, 1))
        nll = sum(getattr(weights, name) * each for name, each in results.items())
        error = per_example((fake.detach().clamp(-1, 1) - real) ** 2).clamp(min=1e-10)
        return results | {"nll": nll, "psnr": 10 * torch.log10(4 / error), "loss": nll}

    def _fooling(self, fake: Tensor, batch: Batch, blur: Tensor) -> Outputs:
        """Returns the generator's adversarial loss."""
        draws, views = (self._decoded(batch[key])[:, 0] for key in ("augment", "views"))
        return {"loss": -per_example(self._disc_logits(fake, draws, views, blur.expand(len(fake))))}

    def _disc_logits(self, image: Tensor, draws: Tensor, views: Tensor, blur: Tensor) -> Tensor:
        with float32(image):
            image = augment(image, draws, blur)
        return self.discriminate(image, views)

    def _decoded(self, rows: Tensor) -> Tensor:
        """Returns the rows of the examples that `model.decoded` selects for decoding."""
        first, group = self.settings.decoded_among(len(rows), self.training)
        return rows.unflatten(0, (-1, group))[:, :first].flatten(0, 1)

    def _for_all(self, results: Outputs, batch: Batch) -> Outputs:
        """Expands the decoded rows' values to the whole batch.

        The other rows get zeros, and the values are scaled up so that the batch's mean equals the
        mean over the decoded rows.
        """
        first, group = self.settings.decoded_among(len(batch["weight"]), self.training)
        if first == group:
            return results
        scaled = {name: each.view(-1, first) * group / first for name, each in results.items()}
        return {name: F.pad(each, (0, group - first)).ravel() for name, each in scaled.items()}
