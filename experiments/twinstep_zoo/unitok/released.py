"""Reads the original's weights, and the ViTamin CLIP checkpoints that training may start from."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from twinstep import Facts, UsageError
from twinstep.images import Preprocessing
from twinstep.weights import Lazy, Tensors
from twinstep_zoo.pickles import as_tensors, find_file, read_pickle, read_weights
from twinstep_zoo.unitok.settings import RESIZE_RATIO

FILE = "unitok_tokenizer.pth"
ADDED = "twinstep"
"""Names the entry of `args` in which an export keeps what the original has no setting for."""
_HEAD_WIDTH = 64
_CLIP_FILES = (
    "open_clip_model.safetensors",
    "model.safetensors",
    "open_clip_pytorch_model.bin",
    "pytorch_model.bin",
)
_RENAMED = {
    "patch_embed.backbone.": "",
    "shortcut.expand": "expand",
    "transformer.resblocks": "blocks",
    ".ln_1.": ".norm1.",
    ".ln_2.": ".norm2.",
    "ln_final": "norm",
    "in_proj_": "qkv.",
    "out_proj": "proj",
    "c_fc": "fc1",
    "c_proj": "fc2",
}
_PER_CODEBOOK = {"codebook.weight": "quantizer.codebooks", "vocab_usage": "quantizer.usage"}


def canonical_weights(released: Tensors) -> Tensors:
    found: Tensors = {}
    stacks: dict[str, dict[int, np.ndarray]] = {}
    for name, tensor in released.items():
        for theirs, ours in _RENAMED.items():
            name = name.replace(theirs, ours)
        if book := re.fullmatch(r"quantizer\.codebooks\.(\d+)\.(.*)", name):
            stacks.setdefault(_PER_CODEBOOK.get(book[2], name), {})[int(book[1])] = tensor.read()
        elif name == "text_encoder.text_projection":
            found["text_encoder.projection.weight"] = tensor.transposed((1, 0))
        elif name == "logit_scale":
            found[name] = Lazy.of(tensor.read().reshape(1))
        elif name == "encoder.pos_embed":
            found[name] = Lazy.of(np.zeros((1, 1, tensor.shape[-1]), np.float32))
        elif not name.endswith(".zero_k_bias"):
            found[name] = tensor
    stacked = {name: np.stack([each[n] for n in sorted(each)]) for name, each in stacks.items()}
    return found | {name: Lazy.of(each) for name, each in stacked.items()}


def read_clip(location: str) -> Tensors:
    """Returns a CLIP's image and text towers under canonical names, without the image head.

    An unknown tensor keeps its name, so that it is later reported as not fitting the model.
    """
    stored = read_weights(find_file(location, _CLIP_FILES, "model.clip"))
    omitted = r"visual\.(trunk\.)?head\..*|visual\.trunk\.(pos_embed|fc_norm\..*)|logit_scale"
    towers = {}
    for name, tensor in stored.items():
        if not re.fullmatch(omitted, name := name.removeprefix("module.")):
            name = re.sub(r"^visual\.trunk\.", "encoder.", name)
            towers[re.sub(r"^text\.", "text_encoder.", name)] = tensor
    return canonical_weights(towers)


def read_original(path: Path) -> tuple[dict[str, Any], Facts, Tensors]:
    """Returns the settings inferred from a release, its pictures' facts and canonical weights."""
    stored = read_pickle(find_file(str(path), [FILE], "FILE"))
    try:
        weights = canonical_weights(as_tensors(stored["trainer"]["unitok"]))
        arguments = stored["args"] if isinstance(stored["args"], Mapping) else vars(stored["args"])
        settings, facts = _settings(weights, arguments), _facts(arguments)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(
            f"{path} is not a UniTok release, which has `args` and, under `trainer`, `unitok`: "
            f"{type(error).__name__}: {error}"
        ) from None
    return settings, facts, weights | {"quantizer.updates": Lazy.of(np.zeros(1, np.float32))}


def usual_heads(width: int) -> int:
    """Returns the number of heads that ViTamin and CLIP have at this width."""
    return max(1, width // _HEAD_WIDTH)


def usual_preprocessing(side: int) -> Preprocessing:
    return Preprocessing(height=side, width=side, channels=3, resize="bicubic")


def _facts(arguments: Mapping[str, Any]) -> Facts:
    added = arguments.get(ADDED, {})
    usual = usual_preprocessing(int(arguments.get("img_size", 256)))
    target = Preprocessing.from_facts(added) if "preprocessing" in added else usual
    return {
        "image_size": [target.height, target.width],
        "channels": 3,
        "preprocessing": target.as_fact(),
        "resize_ratio": float(arguments.get("resize_ratio", RESIZE_RATIO)),
    }


def _settings(weights: Tensors, arguments: Mapping[str, Any]) -> dict[str, Any]:
    def depth(tower: str) -> int:
        return len({name.split(".")[2] for name in weights if name.startswith(f"{tower}.blocks.")})

    width, second = weights["encoder.pool.proj.weight"].shape[:2]
    codebooks, codes, chunk = weights["quantizer.codebooks"].shape
    vocabulary, text_width = weights["text_encoder.token_embedding.weight"].shape
    return {
        "widths": [weights["encoder.stem.conv1.weight"].shape[0], second, width],
        "depth": depth("encoder"),
        "heads": arguments.get(ADDED, {}).get("heads", usual_heads(width)),
        "code_width": codebooks * chunk,
        "codebooks": codebooks,
        "codes": codes,
        "embed_dim": weights["projection.weight"].shape[0],
        "text": {
            "width": text_width,
            "heads": arguments.get("text_heads", usual_heads(text_width)),
            "depth": depth("text_encoder"),
            "vocabulary": vocabulary,
            "context": weights["text_encoder.positional_embedding"].shape[0],
        },
    }


def read_release(path: Path) -> tuple[dict[str, Any], int, Tensors]:
    """Is the released form of `read_original`, with the pictures' side in place of their facts."""
    settings, facts, weights = read_original(path)
    return settings, facts["image_size"][0], weights
