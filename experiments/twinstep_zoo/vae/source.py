"""Reads a diffusers `AutoencoderKL` from the hub or from a folder."""

import json
from dataclasses import dataclass, fields
from pathlib import Path

from twinstep import UsageError
from twinstep.settings import from_dict
from twinstep.weights import HUB, Tensors, download, open_safetensors

STABLE_DIFFUSION_VAE = f"{HUB}stabilityai/sd-vae-ft-mse"
STABLE_DIFFUSION_SCALE = 0.18215
EPS = 1e-6
_CONFIG, _WEIGHTS = "config.json", "diffusion_pytorch_model.safetensors"
_OLDER_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


@dataclass(frozen=True)
class VaeShape:
    """Holds the sizes of a VAE's encoder. The defaults are Stable Diffusion's."""

    block_out_channels: tuple[int, ...] = (128, 256, 512, 512)
    layers_per_block: int = 2
    latent_channels: int = 4
    norm_num_groups: int = 32
    in_channels: int = 3

    @property
    def stride(self) -> int:
        return int(2 ** (len(self.block_out_channels) - 1))


def read_shape(location: str) -> VaeShape:
    if location == STABLE_DIFFUSION_VAE:
        # Its sizes are the defaults, so building the model or counting it downloads nothing.
        return VaeShape()
    path = _file(location, _CONFIG)
    try:
        config = dict(json.loads(path.read_text("utf-8-sig")))
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} is not a JSON object: {error}") from None
    if config.get("act_fn", "silu") != "silu":
        raise UsageError(f"{path} has act_fn={config['act_fn']}, and only silu is supported.")
    return from_dict(
        VaeShape, {f.name: config[f.name] for f in fields(VaeShape) if f.name in config}, str(path)
    )


def weights_file(location: str) -> Path:
    return _file(location, _WEIGHTS)


def read_weights(location: str) -> Tensors:
    tensors, _ = open_safetensors(weights_file(location))
    return {
        ".".join(_OLDER_NAMES.get(part, part) for part in name.split(".")): each
        for name, each in tensors.items()
        if name.startswith(("encoder.", "quant_conv."))
    }


def _file(location: str, name: str) -> Path:
    folder = download(location, [name]) if location.startswith(HUB) else Path(location)
    if not (folder / name).is_file():
        raise UsageError(f"model.vae={location} has no {name}, so it is not a diffusers VAE.")
    return folder / name
