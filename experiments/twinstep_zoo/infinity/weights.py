"""Provides the initial weights: random draws, a trained tokenizer, and warm starts."""

import math
from dataclasses import fields
from pathlib import Path

import numpy as np

from twinstep import UsageError, terminal
from twinstep.errors import listing
from twinstep.settings import from_dict, to_dict
from twinstep.weights import (
    Lazy,
    Shape,
    Tensors,
    check_location,
    name_matches,
    open_weights,
    truncated_normal,
)
from twinstep_zoo.infinity.released import canonical_names
from twinstep_zoo.infinity.settings import Settings
from twinstep_zoo.infinity.tokenizer.released import PARTS, TOKENIZER, embedded, read_tokenizer
from twinstep_zoo.infinity.tokenizer.shape import TokenizerShape

_KEY = "model.tokenizer_from"
_HOW = (
    "Train one with +experiment=infinity_tokenizer, or make one from a release with "
    "`twinstep convert infinity_tokenizer`."
)
_REPLACEABLE = ("word_embed", "head", "cfg_uncond", "text_*")


def drawn(model: Settings, name: str, shape: Shape, rng: np.random.Generator) -> np.ndarray:
    if name_matches(name, TOKENIZER):
        raise UsageError(f"The model needs a trained tokenizer. Name it with {_KEY}=… {_HOW}")
    if name == "cfg_uncond":
        return 1.2 * truncated_normal(rng, shape, 2 / 1.2) / math.sqrt(shape[1])
    if name.endswith("scale_mul_1H11"):
        return np.full(shape, math.log(4))
    if len(shape) == 1:
        return np.zeros(shape) if name.endswith("bias") else np.ones(shape)
    normal = rng.standard_normal(shape, np.float32)
    if name.endswith("ada_gss"):
        return normal / math.sqrt(model.width) * np.array([5e-6] * 2 + [1e-3] * 4)[:, None]
    shrunk = {
        "blocks.*.proj": 1 / math.sqrt(2 * model.depth),
        "blocks.*.fc2": 1 / math.sqrt(2 * model.depth),
        "head": 0.02,
        "head_ada_lin": 1e-3,
    }
    factor = next((each for pattern, each in shrunk.items() if name_matches(name, pattern)), 1.0)
    return normal * (factor / math.sqrt(3 * model.width))


def trained_tokenizer(location: str, shape: TokenizerShape) -> Tensors:
    """Loads the tokenizer from the original's file, its own run or export, or a transformer's."""
    if (file := Path(location)).is_file():
        theirs, tensors = read_tokenizer(file, shape.groups)
        _require_same(shape, theirs, location)
        terminal.say(f"The tokenizer is {terminal.pasteable(file)}")
        return embedded(tensors)
    try:
        check_location(location, _KEY)
        source = open_weights(location)
    except UsageError as error:
        raise UsageError(f"The tokenizer cannot be read. {error} {_HOW}") from None
    if not isinstance(stored := source.card.get("model", {}).get(TOKENIZER), dict):
        raise UsageError(f"{_KEY}={location} holds no tokenizer of Infinity. {_HOW}")
    _require_same(shape, from_dict(TokenizerShape, stored, _KEY), source.origin)
    tensors, described = source.choose("auto", _KEY)
    terminal.say(f"The tokenizer is {described}")
    bare = {name.removeprefix(f"{TOKENIZER}."): each for name, each in tensors.items()}
    return embedded({name: each for name, each in bare.items() if name.startswith(PARTS)})


def _require_same(shape: TokenizerShape, theirs: TokenizerShape, origin: str) -> None:
    if keys := [f.name for f in fields(shape) if getattr(shape, f.name) != getattr(theirs, f.name)]:
        ours, there = (
            ",".join(f"{key}:{to_dict(getattr(each, key))}" for key in keys).replace(" ", "")
            for each in (shape, theirs)
        )
        raise UsageError(
            f"The tokenizer in {origin} does not fit: it has {there}, and the model "
            f"expects {ours}. To use it, add 'model.tokenizer={{{there}}}'."
        )


def warm_started(model: Settings, offered: Tensors, fresh: Tensors) -> Tensors:
    """Adapts the weights that `init_from` offers to this model.

    They may have the original's names. The learned empty caption is cropped or extended to the new
    text length. Input, head and text layers start anew if their shape has changed.
    """
    taken = canonical_names(offered)
    if not model.tokenizer_from and "head_nm.ada_lin.1.weight" in offered:
        raise UsageError(
            f"init_from names a file of the original, which holds no tokenizer. Add {_KEY}=… with "
            "its file, such as infinity_vae_d32reg.pth."
        )
    if model.tokenizer_from:
        taken |= {name: each for name, each in fresh.items() if name_matches(name, TOKENIZER)}
    old, new = offered.get("cfg_uncond"), fresh["cfg_uncond"]
    if old and old.shape != new.shape and old.shape[1:] == new.shape[1:]:
        taken["cfg_uncond"] = Lazy.of(
            np.concatenate([old.read(), new.read()[old.shape[0] :]])[: new.shape[0]]
        )
    changed = [name for name in fresh if name in taken and taken[name].shape != fresh[name].shape]
    if dropped := [
        name for name in changed if any(name_matches(name, each) for each in _REPLACEABLE)
    ]:
        terminal.warn(f"These start anew, as init_from has other shapes: {listing(dropped)}.")
    return taken | {name: fresh[name] for name in dropped}
