"""Implements MAE-ResNet in torch.

Images arrive as (batch, height, width, channel), and feature maps are channels-first.
"""

import torch
from einops import rearrange, repeat
from torch import nn
from torch.nn import functional as F

from twinstep import Batch, Knobs
from twinstep_zoo.mae_resnet.definition import EPS, MaeResNet, groups
from twinstep_zoo.vae.torch_twin import VaeEncoder

Maps = dict[str, torch.Tensor]


def conv(c_in: int, c_out: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(c_in, c_out, size, stride, padding=size // 2, bias=False)


def norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(groups(channels), channels, eps=EPS)


class Block(nn.Module):
    def __init__(self, c_in: int, c_out: int, dropout: float) -> None:
        super().__init__()
        self.downsamples = c_in != c_out
        self.conv1 = conv(c_in, c_out, stride=2 if self.downsamples else 1)
        self.gn1 = norm(c_out)
        self.dropout = nn.Dropout(dropout)
        self.conv2, self.gn2 = conv(c_out, c_out), norm(c_out)
        if self.downsamples:
            self.proj_conv, self.proj_gn = conv(c_in, c_out, 1, stride=2), norm(c_out)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        branch = self.gn2(self.conv2(self.dropout(F.relu(self.gn1(self.conv1(x))))))
        shortcut = self.proj_gn(self.proj_conv(x)) if self.downsamples else x
        return F.relu(shortcut + branch)


class Stage(nn.Module):
    def __init__(self, c_in: int, c_out: int, depth: int, dropout: float) -> None:
        super().__init__()
        widths = [c_in] + [c_out] * (depth - 1)
        self.blocks = nn.ModuleList([Block(width, c_out, dropout) for width in widths])
        self.norm = norm(c_out)

    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        """Returns each block's output, followed by the stage's normalised output."""
        outputs = []
        for block in self.blocks:
            outputs.append(x := block(x))
        return [*outputs, self.norm(x)]


class Encoder(nn.Module):
    def __init__(self, settings: MaeResNet, c_in: int) -> None:
        super().__init__()
        c, dropout = settings.base_channels, settings.dropout_prob
        self.conv1, self.gn1 = conv(c_in, c), norm(c)
        self.layer1 = Stage(c, c, settings.layers[0], dropout)
        self.layer2 = Stage(c, 2 * c, settings.layers[1], dropout)
        self.layer3 = Stage(2 * c, 4 * c, settings.layers[2], dropout)
        self.layer4 = Stage(4 * c, 8 * c, settings.layers[3], dropout)

    def forward(self, x: torch.Tensor, every_block: int = 0) -> Maps:
        maps = {"conv1": (x := F.relu(self.gn1(self.conv1(x))))}
        for name in ("layer1", "layer2", "layer3", "layer4"):
            *inner, x = getattr(self, name)(x)
            maps[name] = x
            if every_block:
                maps |= {
                    f"{name}_blk{b}": y for b, y in enumerate(inner, 1) if b % every_block == 0
                }
        return maps


class ConvNormRelu(nn.Module):
    def __init__(self, c_in: int, c_out: int) -> None:
        super().__init__()
        self.conv, self.gn = conv(c_in, c_out), norm(c_out)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.relu(self.gn(self.conv(x)))


class UpBlock(nn.Module):
    def __init__(self, c_in: int, c_skip: int) -> None:
        super().__init__()
        self.concat_norm = norm(c_in + c_skip)
        self.proj = ConvNormRelu(c_in + c_skip, c_skip)
        self.refine = ConvNormRelu(c_skip, c_skip)

    def forward(self, x: torch.Tensor, skip: torch.Tensor) -> torch.Tensor:
        x = F.interpolate(x, skip.shape[2:], mode="bilinear")
        return self.refine(self.proj(self.concat_norm(torch.cat([x, skip], dim=1))))


class Decoder(nn.Module):
    def __init__(self, c: int, c_out: int) -> None:
        super().__init__()
        self.bridge = ConvNormRelu(8 * c, 8 * c)
        widths = [(8 * c, 4 * c), (4 * c, 2 * c), (2 * c, c), (c, c)]
        self.ups = nn.ModuleList([UpBlock(c_in, c_skip) for c_in, c_skip in widths])
        self.head = nn.Conv2d(c, c_out, 1)

    def forward(self, maps: Maps) -> torch.Tensor:
        x = self.bridge(maps["layer4"])
        for up, skip in zip(self.ups, ("layer3", "layer2", "layer1", "conv1"), strict=True):
            x = up(x, maps[skip])
        return self.head(x)


class MaskedAutoencoder(nn.Module):
    """Reconstructs the masked cells of an image, and classifies it.

    A batch has `image` (bytes, or floats in [−1, 1]), `hidden` (true for each masked cell) and
    `label`. With a VAE it also has `noise`, or else a cached `latent` in place of both `noise` and
    `image`.
    """

    def __init__(self, settings: MaeResNet, channels: int, num_classes: int) -> None:
        super().__init__()
        self.fold_size, self.cell_size = settings.input_patch_size, settings.patch_size
        self.latent_scale = settings.latent_scale
        self.vae = VaeEncoder(settings.vae_shape) if settings.vae_shape else None
        channels = settings.vae_shape.latent_channels if settings.vae_shape else channels
        folded = channels * self.fold_size**2
        self.encoder = Encoder(settings, folded)
        self.decoder = Decoder(settings.base_channels, folded)
        self.fc = nn.Linear(8 * settings.base_channels, num_classes)

    def forward(self, batch: Batch, knobs: Knobs) -> Maps:
        x, mask = self.fold(self.input(batch)), self.mask(batch["hidden"])
        guess, logits = self.autoencode(x * (1 - mask))
        recon_loss = (mask * (guess - x) ** 2).sum((1, 2, 3)) / (mask.sum((1, 2, 3)) + 1e-8)
        cls_loss = F.cross_entropy(logits, batch["label"], reduction="none")
        return {
            "loss": knobs["lambda_cls"] * cls_loss + (1 - knobs["lambda_cls"]) * recon_loss,
            "recon_loss": recon_loss,
            "cls_loss": cls_loss,
            "accuracy": logits.argmax(-1) == batch["label"],
            "mask_ratio": mask.mean((1, 2, 3)),
        }

    def autoencode(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        maps = self.encoder(x)
        logits = self.fc(maps["layer4"].mean((2, 3)))
        return self.decoder(maps).float(), logits.float()

    def reconstruct(self, batch: Batch, knobs: Knobs) -> Maps:
        x, mask = self.fold(self.input(batch)), self.mask(batch["hidden"])
        guess, logits = self.autoencode(x * (1 - mask))
        maps = {"image": x, "mask": mask.expand_as(x), "guess": guess}
        return {name: self.unfold(each) for name, each in maps.items()} | {"logits": logits}

    def classify(self, batch: Batch, knobs: Knobs) -> Maps:
        pooled = self.encoder(self.fold(self.input(batch)))["layer4"].mean((2, 3))
        return {"logits": self.fc(pooled), "features": pooled}

    def probabilities(self, batch: Batch, knobs: Knobs) -> Maps:
        logits = self.classify(batch, knobs)["logits"]
        return {"probabilities": logits.float().softmax(-1)}

    def extract(self, batch: Batch, knobs: Knobs) -> Maps:
        return self.features(self.input(batch))

    def features(
        self, x: torch.Tensor, every_block: int = 2, squares: tuple[int, ...] = (2, 4)
    ) -> Maps:
        """Returns the feature maps and their pooled statistics as (batch, tokens, channels).

        `x` is what `input` returns. Call `eval()` first, to turn dropout off.
        """
        x = self.fold(x)
        found = {"norm_x": torch.sqrt(x.square().mean((2, 3))[:, None] + EPS)}
        for name, each in self.encoder(x, every_block).items():
            found[name] = rearrange(each, "b c h w -> b (h w) c")
            pools = {"": found[name][:, None]} | {
                f"_{n}": rearrange(each, "b c (h i) (w j) -> b (h w) (i j) c", i=n, j=n)
                for n in squares
                if each.shape[2] % n == each.shape[3] % n == 0
            }
            for suffix, pool in pools.items():
                found[f"{name}_mean{suffix}"] = pool.mean(2)
                found[f"{name}_std{suffix}"] = torch.sqrt(pool.var(2, correction=0) + EPS)
        return found

    def input(self, batch: Batch) -> torch.Tensor:
        if "latent" in batch:
            return batch["latent"]
        x = batch["image"] / 127.5 - 1 if batch["image"].dtype == torch.uint8 else batch["image"]
        return x if self.vae is None else self.latent_scale * self.vae(x, batch.get("noise", 0.0))

    def fold(self, x: torch.Tensor) -> torch.Tensor:
        x = rearrange(x, "b (h i) (w j) c -> b (i j c) h w", i=self.fold_size, j=self.fold_size)
        # Permuted views crash the CPU backward pass of torch 2.13.
        return x.clone(memory_format=torch.contiguous_format)

    def unfold(self, x: torch.Tensor) -> torch.Tensor:
        return rearrange(x, "b (i j c) h w -> b (h i) (w j) c", i=self.fold_size, j=self.fold_size)

    def mask(self, hidden: torch.Tensor) -> torch.Tensor:
        return repeat(
            hidden.float(), "b h w -> b 1 (h i) (w j)", i=self.cell_size, j=self.cell_size
        )
