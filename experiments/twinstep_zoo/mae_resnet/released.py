"""Describes the original's files, and maps its tensors' names and axes to ours and back."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from twinstep.settings import Fraction, Positive
from twinstep.weights import Tensors

FOLDER, WEIGHTS, METADATA = "params_ema", "ema_params.msgpack", "metadata.json"
METADATA_OF = {WEIGHTS: METADATA, "ema_model.msgpack": "ema_model.metadata.json"}
"""Pairs the names of an artifact's two files, in the original's order of preference."""
NOTES = "twinstep.json"
"""Names our file beside `FOLDER`, which holds what the original's metadata has no place for."""
SIDE = 256
"""Gives the side of the pictures that the original trains on and generates."""
_UP_BLOCKS = ("43", "32", "21", "10")


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Holds the metadata's `model_config`, with the original's defaults."""

    base_channels: Positive = 64
    layers: tuple[Positive, Positive, Positive, Positive] = (2, 2, 2, 2)
    in_channels: Positive = 3
    patch_size: Positive = 4
    input_patch_size: Positive = 1
    num_classes: Positive = 1000
    dropout_prob: Fraction = 0.0
    use_bf16: bool = False


SHARED_SETTINGS = ("base_channels", "layers", "patch_size", "input_patch_size", "dropout_prob")
"""Lists the keys of `ModelConfig` that are our model's settings too."""


def canonical_name(released: str) -> str:
    name = released.replace("/", ".").replace("concat_norm_fn", "concat_norm")
    name = re.sub(r"stages_(\d+)\.layers_", lambda m: f"layer{int(m[1]) + 1}.blocks.", name)
    name = re.sub(r"(layer\d)_norm", r"\1.norm", name)
    name = re.sub(r"\.up(43|32|21|10)\.", lambda m: f".ups.{_UP_BLOCKS.index(m[1])}.", name)
    return re.sub(r"\.(kernel|scale)$", ".weight", name)


def released_name(canonical: str, rank: int) -> str:
    name = re.sub(r"\.weight$", ".kernel" if rank > 1 else ".scale", canonical)
    name = re.sub(r"\.ups\.(\d)\.", lambda m: f".up{_UP_BLOCKS[int(m[1])]}.", name)
    name = re.sub(r"(layer\d)\.norm", r"\1_norm", name)
    name = re.sub(r"layer(\d)\.blocks\.", lambda m: f"stages_{int(m[1]) - 1}.layers_", name)
    return name.replace("concat_norm", "concat_norm_fn").replace(".", "/")


def canonical_weights(released: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    def laid_out(array: np.ndarray) -> np.ndarray:
        return np.moveaxis(array, (-1, -2), (0, 1)) if array.ndim > 1 else array

    return {
        canonical_name(name): laid_out(np.asarray(array, np.float32))
        for name, array in released.items()
    }


def released_weights(canonical: Tensors) -> Tensors:
    found = {}
    for name, each in canonical.items():
        rank = len(each.shape)
        laid_out = each.transposed([*range(2, rank), 1, 0]) if rank > 1 else each
        found[released_name(name, rank)] = laid_out
    return found


def read_release(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Is the released way to read an artifact's `model_config` and canonical weights."""
    from twinstep_zoo.mae_resnet.converting import read_arrays

    return read_arrays(path)
