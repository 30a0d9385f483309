"""Reads how a pretrained model wants its pixels, and describes a run's preprocessing in return."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from twinstep import Facts, UsageError, terminal
from twinstep.images import Preprocessing
from twinstep_zoo.huggingface.hub import located
from twinstep_zoo.huggingface.library import refused_as, transformers
from twinstep_zoo.huggingface.stored import KEY

Normalisation = dict[str, list[float]]
"""Holds each channel's `mean` and `std`, for values from 0 to 1."""

_FILE = "preprocessor_config.json"
_SIDE = 256


def normalisation_of(pretrained: str | None, channels: int) -> Normalisation:
    """Measures the model's own processor on plain colours, since each has keys of its own."""
    if not pretrained:
        return {"mean": [0.5] * channels, "std": [0.5] * channels}
    if not ((folder := located(pretrained, KEY)) / _FILE).exists():
        raise UsageError(f"{KEY}={pretrained} has no {_FILE}, which says how to scale its pixels.")
    with refused_as(f"The image processor of {KEY}={pretrained} cannot be used"):
        processor = transformers().AutoImageProcessor.from_pretrained(
            folder, trust_remote_code=False
        )
        colours = [(0,) * channels, *map(tuple, (255 * np.eye(channels, dtype=int)).tolist())]
        pictures = [Image.new("L" if channels == 1 else "RGB", (_SIDE,) * 2, c) for c in colours]
        pixels = processor(pictures, return_tensors="pt").pixel_values.numpy().astype(float)
    black, *primaries = pixels[:, :, pixels.shape[2] // 2, pixels.shape[3] // 2]
    gains = np.array(primaries) - black
    if gains.shape != (channels,) * 2 or not np.allclose(gains, np.diag(np.diag(gains))):
        raise UsageError(
            f"The image processor of {KEY}={pretrained} mixes or reorders the channels, which is "
            "not supported. Wrap the model in a module of your own."
        )
    std = 1 / np.diag(gains)
    return {"mean": (-black * std + 0).round(6).tolist(), "std": std.round(6).tolist()}


def save_processor(facts: Facts, normalisation: Normalisation, folder: Path) -> None:
    """Writes a processor that resizes and crops as the run's evaluation does."""
    target = Preprocessing.from_facts(facts)
    filters = Image.Resampling
    settings = {
        "image_processor_type": "BitImageProcessor",
        "do_convert_rgb": len(normalisation["mean"]) == 3,
        "size": {"shortest_edge": max(target.height, target.width)},
        "crop_size": {"height": target.height, "width": target.width},
        "resample": int(filters.LANCZOS if target.resize == "lanczos" else filters.BICUBIC),
        "image_mean": normalisation["mean"],
        "image_std": normalisation["std"],
    }
    (folder / _FILE).write_text(json.dumps(settings, indent=2))
    if target.pixel_range:
        terminal.warn("Pictures have more than 8 bits, which an export's processor will not scale.")
    if target.height != target.width:
        terminal.warn("Pictures are not square, so an export's processor will crop more closely.")
