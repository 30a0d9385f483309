"""Reads the original's transformer files, and infers their settings from the tensors' shapes."""

import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from twinstep import Facts, UsageError, terminal
from twinstep.errors import listing
from twinstep.settings import from_dict, to_dict
from twinstep.weights import Tensors
from twinstep_zoo.infinity.scales import SIDES
from twinstep_zoo.infinity.settings import Settings
from twinstep_zoo.infinity.text import t5
from twinstep_zoo.infinity.tokenizer.released import (
    TOKENIZERS,
    card_beside,
    count,
    embedded,
    read_tokenizer,
    require_shapes,
    tokenizers_in,
)
from twinstep_zoo.infinity.tokenizer.shape import TokenizerShape
from twinstep_zoo.pickles import read_weights

M = TypeVar("M", bound=Settings)
T = TypeVar("T")
_CHUNKED = re.compile(r"block_chunks\.(\d+)\.module\.(\d+)\.")
FLATTENED = {"text_proj_for_sos.ca.": "text_proj_for_sos.", "head_nm.ada_lin.": "head_ada_lin."}
TRANSFORMER = "infinity.pth"
UNTOLD = "text_encoder", "ratios", "max_scales", "sampling"
"""Lists the settings that no tensor tells, and that an export's card therefore holds."""
_PAIRED = {"infinity_2b_reg": "infinity_vae_d32reg"}
"""Names a release's tokenizer where the bit count cannot: several released ones have 32 bits."""


def canonical_names(released: Mapping[str, T]) -> dict[str, T]:
    places = [int(found[2]) for name in released if (found := _CHUNKED.match(name))]
    per_chunk = max(places, default=0) + 1

    def renamed(name: str) -> str:
        for old, new in FLATTENED.items():
            name = name.replace(old, new)
        return _CHUNKED.sub(lambda m: f"blocks.{int(m[1]) * per_chunk + int(m[2])}.", name)

    return {renamed(n): each for n, each in released.items() if not n.endswith("zero_k_bias")}


def read_original(kind: type[M], path: Path) -> tuple[M, Facts, Tensors]:
    """Reads a file, a training checkpoint, a sharded folder or that of `--format original`.

    The tokenizer's file must lie beside it.
    """
    path = path / TRANSFORMER if (path / TRANSFORMER).is_file() else path
    weights = canonical_names(_read(path))
    try:
        width, bits = weights["word_embed.weight"].shape
        text_length, text_dim = weights["cfg_uncond"].shape
        heads = weights["blocks.0.sa.scale_mul_1H11"].shape[1]
        outputs = weights["head.weight"].shape[0]
    except (KeyError, ValueError, IndexError) as error:
        raise UsageError(f"{path} is not an Infinity transformer: it lacks {error}.") from None
    shape, tokenizer = _tokenizer_beside(path, bits)
    encoders = {each: name for name, each in t5.WIDTHS.items()}
    card = card_beside(path)
    settings = {
        "width": width,
        "depth": count(weights, "blocks."),
        "heads": heads,
        "tokenizer": to_dict(shape),
        "patchify": bits != shape.bits,
        "text_encoder": encoders.get(text_dim, Settings.text_encoder),
        "text_dim": text_dim,
        "text_length": text_length,
        "labels": "bits" if outputs == 2 * bits else "index",
    }
    model = from_dict(
        kind, settings | {k: card.model[k] for k in UNTOLD if k in card.model}, "model"
    )
    from twinstep_zoo.infinity.flax_twin import Transformer

    weights |= embedded(tokenizer)
    require_shapes(weights, functools.partial(Transformer, model), path)
    released = {"image_size": [SIDES[-1] * model.token_pixels] * 2, "channels": 3}
    return model, card.facts or released, weights


def _read(path: Path) -> Tensors:
    if not path.is_dir():
        return read_weights(path, "trainer/gpt_ema_fsdp", "trainer/gpt_fsdp")
    if not (indexes := sorted(path.glob("*.index.json"))):
        raise UsageError(f"{path} has no *.index.json, so it is not a sharded model.")
    try:
        names = json.loads(indexes[0].read_text("utf-8-sig"))["weight_map"].values()
        shards = sorted({path / Path(name).name for name in names})
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise UsageError(f"{indexes[0]} is damaged: it should have a weight_map.") from None
    return {name: each for shard in shards for name, each in read_weights(shard).items()}


def _tokenizer_beside(path: Path, bits: int) -> tuple[TokenizerShape, Tensors]:
    folder = path.absolute().parent
    files = tokenizers_in(folder)
    files = [each for each in files if each.stem == _PAIRED.get(path.stem)] or files
    found = {file: read_tokenizer(file) for file in files}
    fitting = [file for file, (shape, _) in found.items() if bits in (shape.bits, 4 * shape.bits)]
    if len(fitting) != 1:
        there = listing(f"{file.name} ({shape.bits} bits)" for file, (shape, _) in found.items())
        raise UsageError(
            f"{path} needs its tokenizer beside it: exactly one file {TOKENIZERS} that gives "
            f"tokens of {bits} bits. {folder} has {there or 'none'}."
        )
    terminal.say(f"The tokenizer is {terminal.pasteable(fitting[0])}")
    return found[fitting[0]]


def read_release(kind: type[M], path: Path) -> tuple[M, Tensors]:
    """Is the released form of `read_original`, without the facts."""
    model, _, weights = read_original(kind, path)
    return model, weights
