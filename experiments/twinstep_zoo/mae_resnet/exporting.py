"""Implements `export --format original`, which writes what the original's generator loads."""

import functools
import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from twinstep import Facts, UsageError, files, terminal
from twinstep.settings import to_dict
from twinstep.weights import Lazy, Slices, Tensors, digest_of, require_fit
from twinstep_zoo.flax_files import write_tree
from twinstep_zoo.mae_resnet import released
from twinstep_zoo.vae.source import STABLE_DIFFUSION_SCALE, STABLE_DIFFUSION_VAE

if TYPE_CHECKING:
    from twinstep_zoo.mae_resnet.definition import MaeResNet

_GROUPS = 32
"""Gives the fixed group count of the original's `concat_norm_fn`."""
_GRID = 32
"""Gives the side of the grid that the original masks once, whenever it builds the model."""


def export_original(model: "MaeResNet", weights: Tensors, facts: Facts, folder: Path) -> None:
    _check_loads(model)
    past = facts.get("original", {})
    config = released.ModelConfig(
        **{key: getattr(model, key) for key in released.SHARED_SETTINGS},
        in_channels=model.in_channels(facts),
        num_classes=facts["num_classes"],
        use_bf16=past.get("precision") == "bf16",
    )
    require_fit(weights, model.shapes(config.in_channels, config.num_classes), "The weights")
    checked = {
        name: Lazy(each.shape, functools.partial(_finite, name, each))
        for name, each in weights.items()
    }
    metadata = {
        "format": "flax.msgpack",
        "kind": "mae",
        "backend": "jax",
        "ema_decay": float(past.get("ema_decay") or 0),  # Raw weights are an average with decay 0.
        "step": past.get("step", 0),
        "path": f"{released.FOLDER}/{released.WEIGHTS}",
        "model_config": asdict(config),
    }
    settings = to_dict(replace(model, latent_cache=None, write_latents=None))
    notes = {"weights": digest_of(weights), "model": settings, "facts": dict(facts)}

    (artifact := folder / released.FOLDER).mkdir()
    write_tree(artifact / released.WEIGHTS, released.released_weights(checked))
    files.write_text(artifact / released.METADATA, json.dumps(metadata, indent=2) + "\n")
    files.write_text(folder / released.NOTES, json.dumps(notes, indent=2) + "\n")
    _warn_of_other_input(model, facts)


def _check_loads(model: "MaeResNet") -> None:
    if model.base_channels % _GROUPS:
        wider = -(-model.base_channels // _GROUPS) * _GROUPS
        raise UsageError(
            f"The original cannot load model.base_channels={model.base_channels}, because its "
            f"decoder splits the channels into {_GROUPS} groups. Train with a multiple of "
            f"{_GROUPS}, such as model.base_channels={wider}."
        )
    if _GRID % model.patch_size:
        raise UsageError(
            f"The original cannot load model.patch_size={model.patch_size}, because it builds the "
            f"model by masking a {_GRID}×{_GRID} grid. Add model.patch_size=2 to this command: the "
            "mask has no part in the features that the generator reads."
        )


def _finite(name: str, tensor: Lazy, index: Slices) -> np.ndarray:
    block = np.asarray(tensor.load(index), np.float32)
    if not np.isfinite(block).all():
        raise UsageError(f"{name} has values that are not finite. Choose an earlier --step.")
    return block


def _warn_of_other_input(model: "MaeResNet", facts: Facts) -> None:
    """Names what the generator does otherwise than training did, as the file cannot tell it."""
    (height, width), side, found = facts["image_size"], released.SIDE, []
    if (height, width) != (side, side):
        found.append(f"pictures of {side}×{side}, not {height}×{width}")
    if model.input == "pixel" and facts["channels"] != 3:
        found.append(f"3 channels, not {facts['channels']}")
    if model.vae != STABLE_DIFFUSION_VAE:
        found.append(f"the VAE {STABLE_DIFFUSION_VAE}, which model.vae={model.vae} may not be")
    if model.latent_scale != STABLE_DIFFUSION_SCALE:
        found.append(f"latents times {STABLE_DIFFUSION_SCALE}, not {model.latent_scale}")
    if found:
        terminal.warn(
            "The original loads this model, but its generator was written for other input: "
            f"{'; '.join(found)}. Change the generator to match, or the features will be poor."
        )
