"""Writes a tokenizer as the original's checkpoint, for `export --format original`."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from twinstep import Facts, terminal
from twinstep.images import Preprocessing
from twinstep.weights import Lazy, Tensors
from twinstep_zoo.bpe import CLIP_VOCABULARY
from twinstep_zoo.unitok.released import ADDED, usual_heads, usual_preprocessing
from twinstep_zoo.unitok.settings import RESIZE_RATIO, Settings

_VARIANTS = {((128, 256, 768), 14, 12): "vitamin_base", ((160, 320, 1024), 31, 16): "vitamin_large"}
"""Maps the widths, the depth and the heads of each variant that the original builds to its name."""
_NO_VARIANT = "custom"
"""Is a name that the original refuses. With a variant's name, other heads would load unnoticed."""
_RENAMED = {
    r"^encoder\.(stem|stages|pool)\.": r"encoder.patch_embed.backbone.\1.",
    r"\.expand\.": ".shortcut.expand.",
    r"^text_encoder\.norm\.": "text_encoder.ln_final.",
    r"^(text_encoder\..*)\.norm(\d)\.": r"\1.ln_\2.",
    r"^(text_encoder\..*)\.qkv\.": r"\1.in_proj_",
    r"^(text_encoder\..*)\.proj\.": r"\1.out_proj.",
    r"^(text_encoder\..*)\.fc1\.": r"\1.c_fc.",
    r"^(text_encoder\..*)\.fc2\.": r"\1.c_proj.",
    r"^text_encoder\.blocks\.": "text_encoder.transformer.resblocks.",
}
_PER_CODEBOOK = {"quantizer.codebooks": "codebook.weight", "quantizer.usage": "vocab_usage"}


def write_release(settings: Settings, weights: Tensors, facts: Facts, path: Path) -> None:
    import torch

    arguments = original_arguments(settings, facts)
    _warn_of_limits(settings, facts, arguments)
    state = {
        name: torch.from_numpy(each.read()).float()
        for name, each in original_weights(weights).items()
    }
    with path.open("wb") as file:
        torch.save({"args": arguments, "trainer": {"unitok": state}}, file)


def original_weights(weights: Tensors) -> Tensors:
    """Returns the tokenizer's tensors under the original's names. Large ones are not read."""
    found: Tensors = {}
    for name, tensor in weights.items():
        if part := _PER_CODEBOOK.get(name):
            books = enumerate(tensor.read())
            found |= {f"quantizer.codebooks.{n}.{part}": Lazy.of(each) for n, each in books}
        elif name == "text_encoder.projection.weight":
            found["text_encoder.text_projection"] = tensor.transposed((1, 0))
        elif name == "logit_scale":
            found[name] = Lazy.of(tensor.read().reshape(()))
        elif name != "quantizer.updates":
            for ours, theirs in _RENAMED.items():
                name = re.sub(ours, theirs, name)
            found[name] = tensor
        if name.endswith(".q_bias"):
            zeros = np.zeros(tensor.shape, np.float32)
            found[name.replace("q_bias", "zero_k_bias")] = Lazy.of(zeros)
    return found


def original_arguments(settings: Settings, facts: Facts) -> dict[str, Any]:
    """Returns the checkpoint's `args`. Those that it leaves out take the original's defaults."""
    text, target = settings.text, Preprocessing.from_facts(facts)
    side = min(target.height, target.width)
    arguments: dict[str, Any] = {
        "model": _VARIANTS.get((settings.widths, settings.depth, settings.heads), _NO_VARIANT),
        "img_size": side,
        "vocab_size": settings.codebooks * settings.codes,
        "vocab_width": settings.code_width,
        "num_codebooks": settings.codebooks,
        "embed_dim": settings.embed_dim,
        "text_width": text.width,
        "text_heads": text.heads,
        "text_layers": text.depth,
        "text_vocab_size": text.vocabulary,
        "text_context_length": text.context,
    }
    if (ratio := facts.get("resize_ratio", RESIZE_RATIO)) != RESIZE_RATIO:
        arguments["resize_ratio"] = ratio
    added: dict[str, Any] = {}
    if settings.heads != usual_heads(settings.widths[2]):
        added["heads"] = settings.heads
    if target != usual_preprocessing(side):
        added["preprocessing"] = target.as_fact()
    return arguments | ({ADDED: added} if added else {})


def _warn_of_limits(settings: Settings, facts: Facts, arguments: dict[str, Any]) -> None:
    def described(widths: tuple[int, ...], depth: int, heads: int) -> str:
        return f"widths={list(widths)}, depth={depth}, heads={heads}"

    if arguments["model"] == _NO_VARIANT:
        known = " and ".join(f"{name} ({described(*sizes)})" for sizes, name in _VARIANTS.items())
        terminal.warn(
            f"The original cannot load this file: it builds only {known}, and this model has "
            f"{described(settings.widths, settings.depth, settings.heads)}. `twinstep convert` "
            "reads it. For the original, train +experiment=unitok_base or unitok_large."
        )
    if settings.text.vocabulary != CLIP_VOCABULARY:
        terminal.warn(
            f"The original's tokenizer gives CLIP's {CLIP_VOCABULARY:,} ids, and this text tower "
            f"has {settings.text.vocabulary:,}. There it can embed no text."
        )
    if len(set(facts["image_size"])) > 1:
        terminal.warn(
            f"The model was trained at {facts['image_size']}, but the original takes only "
            f"squares, so it gets img_size={arguments['img_size']}."
        )
