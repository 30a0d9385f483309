"""Implements MAE-ResNet in Flax NNX. Feature maps are (batch, height, width, channel)."""

import jax
import jax.numpy as jnp
import optax
from einops import rearrange, repeat
from flax import nnx

from twinstep import Batch, Knobs
from twinstep_zoo.layers.flax_ops import group_norm
from twinstep_zoo.mae_resnet.definition import EPS, MaeResNet, groups
from twinstep_zoo.vae.flax_twin import VaeEncoder

Maps = dict[str, jax.Array]


def conv(c_in: int, c_out: int, rngs: nnx.Rngs, size: int = 3, stride: int = 1) -> nnx.Conv:
    return nnx.Conv(c_in, c_out, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs)


def norm(channels: int, rngs: nnx.Rngs) -> nnx.GroupNorm:
    return group_norm(channels, groups(channels), EPS, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, c_in: int, c_out: int, dropout: float, rngs: nnx.Rngs) -> None:
        self.downsamples = c_in != c_out
        self.conv1 = conv(c_in, c_out, rngs, stride=2 if self.downsamples else 1)
        self.gn1 = norm(c_out, rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs if dropout else None)
        self.conv2, self.gn2 = conv(c_out, c_out, rngs), norm(c_out, rngs)
        if self.downsamples:
            self.proj_conv, self.proj_gn = conv(c_in, c_out, rngs, 1, stride=2), norm(c_out, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        branch = self.gn2(self.conv2(self.dropout(nnx.relu(self.gn1(self.conv1(x))))))
        shortcut = self.proj_gn(self.proj_conv(x)) if self.downsamples else x
        return nnx.relu(shortcut + branch)


class Stage(nnx.Module):
    def __init__(self, c_in: int, c_out: int, depth: int, dropout: float, rngs: nnx.Rngs) -> None:
        widths = [c_in] + [c_out] * (depth - 1)
        self.blocks = nnx.List([Block(width, c_out, dropout, rngs) for width in widths])
        self.norm = norm(c_out, rngs)

    def __call__(self, x: jax.Array) -> list[jax.Array]:
        """Returns each block's output, followed by the stage's normalised output."""
        outputs = []
        for block in self.blocks:
            outputs.append(x := block(x))
        return [*outputs, self.norm(x)]


class Encoder(nnx.Module):
    def __init__(self, settings: MaeResNet, c_in: int, rngs: nnx.Rngs) -> None:
        c, dropout = settings.base_channels, settings.dropout_prob
        self.conv1, self.gn1 = conv(c_in, c, rngs), norm(c, rngs)
        self.layer1 = Stage(c, c, settings.layers[0], dropout, rngs)
        self.layer2 = Stage(c, 2 * c, settings.layers[1], dropout, rngs)
        self.layer3 = Stage(2 * c, 4 * c, settings.layers[2], dropout, rngs)
        self.layer4 = Stage(4 * c, 8 * c, settings.layers[3], dropout, rngs)

    def __call__(self, x: jax.Array, every_block: int = 0) -> Maps:
        maps = {"conv1": (x := nnx.relu(self.gn1(self.conv1(x))))}
        for name in ("layer1", "layer2", "layer3", "layer4"):
            *inner, x = getattr(self, name)(x)
            maps[name] = x
            if every_block:
                maps |= {
                    f"{name}_blk{b}": y for b, y in enumerate(inner, 1) if b % every_block == 0
                }
        return maps


class ConvNormRelu(nnx.Module):
    def __init__(self, c_in: int, c_out: int, rngs: nnx.Rngs) -> None:
        self.conv, self.gn = conv(c_in, c_out, rngs), norm(c_out, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.relu(self.gn(self.conv(x)))


class UpBlock(nnx.Module):
    def __init__(self, c_in: int, c_skip: int, rngs: nnx.Rngs) -> None:
        self.concat_norm = norm(c_in + c_skip, rngs)
        self.proj = ConvNormRelu(c_in + c_skip, c_skip, rngs)
        self.refine = ConvNormRelu(c_skip, c_skip, rngs)

    def __call__(self, x: jax.Array, skip: jax.Array) -> jax.Array:
        x = jax.image.resize(x, (*skip.shape[:3], x.shape[3]), "bilinear")
        return self.refine(self.proj(self.concat_norm(jnp.concatenate([x, skip], axis=-1))))


class Decoder(nnx.Module):
    def __init__(self, c: int, c_out: int, rngs: nnx.Rngs) -> None:
        self.bridge = ConvNormRelu(8 * c, 8 * c, rngs)
        widths = [(8 * c, 4 * c), (4 * c, 2 * c), (2 * c, c), (c, c)]
        self.ups = nnx.List([UpBlock(c_in, c_skip, rngs) for c_in, c_skip in widths])
        self.head = nnx.Conv(c, c_out, (1, 1), rngs=rngs)

    def __call__(self, maps: Maps) -> jax.Array:
        x = self.bridge(maps["layer4"])
        for up, skip in zip(self.ups, ("layer3", "layer2", "layer1", "conv1"), strict=True):
            x = up(x, maps[skip])
        return self.head(x)


class MaskedAutoencoder(nnx.Module):
    """Reconstructs the masked cells of an image, and classifies it.

    A batch has `image` (bytes, or floats in [−1, 1]), `hidden` (true for each masked cell) and
    `label`. With a VAE it also has `noise`, or else a cached `latent` in place of both `noise` and
    `image`.
    """

    def __init__(
        self, settings: MaeResNet, channels: int, num_classes: int, rngs: nnx.Rngs
    ) -> None:
        self.fold_size, self.cell_size = settings.input_patch_size, settings.patch_size
        self.latent_scale = settings.latent_scale
        self.vae = VaeEncoder(settings.vae_shape, rngs) if settings.vae_shape else None
        channels = settings.vae_shape.latent_channels if settings.vae_shape else channels
        folded = channels * self.fold_size**2
        self.encoder = Encoder(settings, folded, rngs)
        self.decoder = Decoder(settings.base_channels, folded, rngs)
        self.fc = nnx.Linear(8 * settings.base_channels, num_classes, rngs=rngs)

    def __call__(self, batch: Batch, knobs: Knobs) -> Maps:
        x, mask = self.fold(self.input(batch)), self.mask(batch["hidden"])
        guess, logits = self.autoencode(x * (1 - mask))
        recon_loss = (mask * (guess - x) ** 2).sum((1, 2, 3)) / (mask.sum((1, 2, 3)) + 1e-8)
        cls_loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
        return {
            "loss": knobs["lambda_cls"] * cls_loss + (1 - knobs["lambda_cls"]) * recon_loss,
            "recon_loss": recon_loss,
            "cls_loss": cls_loss,
            "accuracy": logits.argmax(-1) == batch["label"],
            "mask_ratio": mask.mean((1, 2, 3)),
        }

    def autoencode(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        maps = self.encoder(x)
        logits = self.fc(maps["layer4"].mean((1, 2)))
        return self.decoder(maps).astype(jnp.float32), logits.astype(jnp.float32)

    def reconstruct(self, batch: Batch, knobs: Knobs) -> Maps:
        x, mask = self.fold(self.input(batch)), self.mask(batch["hidden"])
        guess, logits = self.autoencode(x * (1 - mask))
        maps = {"image": x, "mask": jnp.broadcast_to(mask, x.shape), "guess": guess}
        return {name: self.unfold(each) for name, each in maps.items()} | {"logits": logits}

    def classify(self, batch: Batch, knobs: Knobs) -> Maps:
        pooled = self.encoder(self.fold(self.input(batch)))["layer4"].mean((1, 2))
        return {"logits": self.fc(pooled), "features": pooled}

    def probabilities(self, batch: Batch, knobs: Knobs) -> Maps:
        logits = self.classify(batch, knobs)["logits"]
        return {"probabilities": nnx.softmax(logits.astype(jnp.float32))}

    def extract(self, batch: Batch, knobs: Knobs) -> Maps:
        return self.features(self.input(batch))

    def features(
        self, x: jax.Array, every_block: int = 2, squares: tuple[int, ...] = (2, 4)
    ) -> Maps:
        """Returns the feature maps and their pooled statistics as (batch, tokens, channels).

        `x` is what `input` returns. Call `eval()` first, to turn dropout off.
        """
        x = self.fold(x)
        found = {"norm_x": jnp.sqrt(jnp.square(x).mean((1, 2))[:, None] + EPS)}
        for name, each in self.encoder(x, every_block).items():
            found[name] = rearrange(each, "b h w c -> b (h w) c")
            pools = {"": found[name][:, None]} | {
                f"_{n}": rearrange(each, "b (h i) (w j) c -> b (h w) (i j) c", i=n, j=n)
                for n in squares
                if each.shape[1] % n == each.shape[2] % n == 0
            }
            for suffix, pool in pools.items():
                found[f"{name}_mean{suffix}"] = pool.mean(2)
                found[f"{name}_std{suffix}"] = jnp.sqrt(pool.var(2) + EPS)
        return found

    def input(self, batch: Batch) -> jax.Array:
        if "latent" in batch:
            return batch["latent"]
        x = batch["image"] / 127.5 - 1 if batch["image"].dtype == jnp.uint8 else batch["image"]
        return x if self.vae is None else self.latent_scale * self.vae(x, batch.get("noise", 0.0))

    def fold(self, x: jax.Array) -> jax.Array:
        return rearrange(x, "b (h i) (w j) c -> b h w (i j c)", i=self.fold_size, j=self.fold_size)

    def unfold(self, x: jax.Array) -> jax.Array:
        return rearrange(x, "b h w (i j c) -> b (h i) (w j) c", i=self.fold_size, j=self.fold_size)

    def mask(self, hidden: jax.Array) -> jax.Array:
        cells = hidden.astype(jnp.float32)
        return repeat(cells, "b h w -> b (h i) (w j) 1", i=self.cell_size, j=self.cell_size)
