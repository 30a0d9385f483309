"""Provides the weights of the discriminator's frozen backbone, pretrained or random."""

import json
import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from twinstep import UsageError
from twinstep.datasets import stable_hash
from twinstep.weights import Lazy, Shape, Tensors, lecun_normal, require_fit
from twinstep_zoo.layers import resampling
from twinstep_zoo.pickles import find_file, read_weights
from twinstep_zoo.unitok.settings import Discriminator

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_KEY = "model.discriminator.backbone"
_FILES = ("model.safetensors", "dinov2_vits14_pretrain.pth")
_PUBLISHED_HEADS = {384: 6, 768: 12, 1024: 16}
"""Maps the width of each published DINOv2 to its number of heads, which no tensor's shape shows."""
_FROM_TRANSFORMERS = {
    "cls_token": "embeddings.cls_token",
    "mask_token": "embeddings.mask_token",
    "pos_embed": "embeddings.position_embeddings",
    "patch_embed": "embeddings.patch_embeddings.projection",
    "blocks": "encoder.layer",
    "attn.proj": "attention.output.dense",
    "gamma1": "layer_scale1.lambda1",
    "gamma2": "layer_scale2.lambda1",
}


def position_factor(grid: int, side: int) -> float:
    """Returns the factor that resizes one axis of the position embedding to `side` patches.

    The added 0.1 is DINOv2's own guard against rounding.
    """
    return (side + 0.1) / grid


def position_resampling(grid: int, height: int, width: int) -> list[np.ndarray]:
    """Returns the matrices that resize the position embedding's rows and columns."""
    if height == width == grid:
        return [np.eye(grid, dtype=np.float32)] * 2
    return [resampling.bicubic(grid, n, 1 / position_factor(grid, n)) for n in (height, width)]


def backbone_weights(settings: Discriminator) -> Tensors:
    shapes = _shapes(settings)
    if not settings.backbone:
        return {name: Lazy.of(_random(name, shape)) for name, shape in shapes.items()}
    file = find_file(settings.backbone, _FILES, _KEY)
    stored = read_weights(file)
    if "pos_embed" in stored or "cls_token" in stored:
        return _from_original(stored, settings, file)
    try:
        found = {name: _from_transformers(stored, name) for name in shapes}
    except KeyError as error:
        raise UsageError(
            f"{_KEY}={settings.backbone} lacks {error}, so it is not a DINOv2 with "
            f"{settings.depth} or more blocks, in transformers' format or in its authors'."
        ) from None
    for name, shape in shapes.items():
        if found[name].shape != shape:
            raise UsageError(
                f"{_KEY}={settings.backbone} has a {name} of shape {found[name].shape}, not "
                f"{shape}. Set model.discriminator.width, .heads, .patch and .grid to fit it."
            )
    if file.name == "model.safetensors" and settings.backbone != str(file):
        _check_heads(settings)
    return found


def _from_original(stored: Tensors, settings: Discriminator, file: Path) -> Tensors:
    """Reads the flat state dictionary of DINOv2's authors, which must have no other tensor."""

    def theirs(name: str) -> str:
        return re.sub(r"gamma(\d)", r"ls\1.gamma", name).replace("patch_embed", "patch_embed.proj")

    # The blocks after the last tap are checked like the others, and then left out.
    blocks = {name.split(".")[1] for name in stored if name.startswith("blocks.")}
    whole = _shapes(replace(settings, taps=(max(len(blocks), settings.depth) - 1,)))
    try:
        require_fit(stored, {theirs(n): s for n, s in whole.items()}, f"The weights in {file}")
    except UsageError as error:
        raise UsageError(
            f"{error}\n{_KEY} takes a DINOv2 without registers, whose sizes are those in "
            "model.discriminator.width, .patch, .grid and .taps."
        ) from None
    if (heads := _PUBLISHED_HEADS.get(settings.width, settings.heads)) != settings.heads:
        raise UsageError(f"{_KEY} has {heads} heads. Add model.discriminator.heads={heads}.")
    return {name: stored[theirs(name)] for name in _shapes(settings)}


def _check_heads(settings: Discriminator) -> None:
    """Checks the number of heads against `config.json`, since no tensor's shape shows it."""
    path = find_file(settings.backbone or "", ["config.json"], _KEY)
    try:
        heads = json.loads(path.read_text("utf-8-sig"))["num_attention_heads"]
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} does not give num_attention_heads: {error}") from None
    if heads != settings.heads:
        raise UsageError(f"{_KEY} has {heads} heads. Add model.discriminator.heads={heads}.")


def _from_transformers(stored: Tensors, name: str) -> Lazy:
    name = f"layer{name}" if name.startswith("norm.") else name
    for ours, theirs in _FROM_TRANSFORMERS.items():
        name = name.replace(ours, theirs)
    if "attn.qkv" not in name:
        return stored[name]
    parts = [f"attention.attention.{each}" for each in ("query", "key", "value")]
    return Lazy.of(np.concatenate([stored[name.replace("attn.qkv", p)].read() for p in parts]))


def _random(name: str, shape: Shape) -> np.ndarray:
    """Returns the same random tensor in every run, since no checkpoint holds `fixed` weights."""
    rng = np.random.default_rng(stable_hash("random backbone", name))
    if len(shape) == 1:
        return np.full(shape, 0.0 if name.endswith("bias") else 1.0, np.float32)
    if name.endswith("weight"):
        return lecun_normal(rng, shape)
    return rng.standard_normal(shape, np.float32) / math.sqrt(shape[-1])


def _shapes(settings: Discriminator) -> dict[str, Shape]:
    w, patch = settings.width, settings.patch
    layers: dict[str, Shape] = {"patch_embed": (w, 3, patch, patch), "norm": (w,)}
    shapes: dict[str, Shape] = {"cls_token": (1, 1, w), "pos_embed": (1, 1 + settings.grid**2, w)}
    shapes["mask_token"] = (1, w)
    block = {"norm1": (w,), "attn.qkv": (3 * w, w), "attn.proj": (w, w)}
    block |= {"norm2": (w,), "mlp.fc1": (4 * w, w), "mlp.fc2": (w, 4 * w)}
    for n in range(settings.depth):
        layers |= {f"blocks.{n}.{name}": shape for name, shape in block.items()}
        shapes |= {f"blocks.{n}.gamma1": (w,), f"blocks.{n}.gamma2": (w,)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes
