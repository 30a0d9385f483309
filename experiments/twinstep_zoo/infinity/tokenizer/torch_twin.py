"""Implements the tokenizer's training losses and discriminator in torch."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from twinstep import Batch, Carry, Knobs, Outputs
from twinstep_lightning.collectives import all_sum
from twinstep_lightning.layers import BatchNorm
from twinstep_zoo.infinity.tokenizer.definition import CRITIC, BitTokenizer, training_grids
from twinstep_zoo.infinity.tokenizer.torch_autoencoder import Autoencoder
from twinstep_zoo.infinity.tokenizer.torch_quantiser import quantise
from twinstep_zoo.layers.torch_losses import hinge, per_example
from twinstep_zoo.layers.torch_ops import float32, signed
from twinstep_zoo.lpips.torch_twin import Distance


class Stage(nn.Module):
    def __init__(self, c_in: int, c_out: int, stride: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(c_in, c_out, 4, stride, padding=1, bias=False)
        self.norm = BatchNorm(c_out, momentum=0.9)

    def forward(self, x: Tensor) -> Tensor:
        return F.leaky_relu(self.norm(self.conv(x)), 0.2)


class PatchGan(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        widths = itertools.pairwise(width * m for m in (1, 2, 4, 8))
        self.conv_in = nn.Conv2d(3, width, 4, 2, padding=1)
        self.stages = nn.ModuleList(Stage(*c, s) for c, s in zip(widths, (2, 2, 1), strict=True))
        self.conv_out = nn.Conv2d(8 * width, 1, 4, padding=1)

    def forward(self, image: Tensor) -> Tensor:
        x = F.leaky_relu(self.conv_in(channels_first(image)), 0.2)
        for stage in self.stages:
            x = stage(x)
        return self.conv_out(x)


class TokenizerTwin(Autoencoder):
    """Computes the tokenizer's losses on a batch in which each row is a group of pictures.

    `image` is (batch, picture, height, width, channel).
    """

    def __init__(self, model: BitTokenizer) -> None:
        super().__init__(model.tokenizer)
        self.critic = PatchGan(model.critic_width) if model.critic_width else None
        self.lpips = Distance(model.lpips) if model.lpips else None

    def forward(self, batch: Batch, knobs: Knobs) -> Outputs:
        with float32(batch["image"]):
            image, guess, aux = self._autoencode(batch)
            error = per_example((guess.clamp(-1, 1) - image).square())
            terms = {"l1": per_example((guess - image).abs()), "aux": aux}
            if self.lpips is not None:
                terms["perceptual"] = self.lpips(channels_first(image), channels_first(guess))
            if self.critic is not None and CRITIC in knobs.active:
                terms["adversarial"] = -per_example(self.critic(guess))
        loss = sum(knobs[f"lambda_{name}"] * term for name, term in terms.items())
        found: Outputs = {"loss": loss, **terms, "psnr": -10 * (error / 4 + 1e-10).log10()}
        outputs: Outputs = {name: _by_row(each, batch) for name, each in found.items()}
        return outputs | {"guess": Carry(guess.reshape(batch["image"].shape))}

    def criticise(self, batch: Batch, knobs: Knobs) -> Outputs:
        assert self.critic is not None
        with float32(weight := batch["weight"]):
            real, fake = (self.critic(signed(batch[n]).flatten(0, 1)) for n in ("image", "guess"))
        means = torch.stack([_by_row(real, batch), _by_row(fake, batch)])
        centres = all_sum((means * weight).sum(1)) / all_sum(weight.sum()).clamp(min=1)
        drift = (centres.abs() - 0.1).relu().square().sum()
        loss = _by_row(hinge(real, fake), batch) / 2 + 0.05 * drift
        return {"loss": loss, "real": means[0], "fake": means[1]}

    def reconstruct(self, batch: Batch, knobs: Knobs) -> Outputs:
        with float32(batch["image"]):
            image, guess, _ = self._autoencode(batch)
        return {"image": image, "guess": guess.clamp(-1, 1)}

    def _autoencode(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        image, group = signed(batch["image"]).flatten(0, 1), batch["image"].shape[1]
        keep, weight = (batch[n].repeat_interleave(group, 0).float() for n in ("keep", "weight"))
        features = self.encoder(image)
        code, losses = quantise(features, training_grids(features.shape[1]), keep, weight)
        return image, self.decoder(code), (losses * keep).sum(1) / keep.sum(1)


def channels_first(image: Tensor) -> Tensor:
    return image.permute(0, 3, 1, 2)


def _by_row(values: Tensor, batch: Batch) -> Tensor:
    return values.reshape(len(batch["weight"]), -1).mean(1)
