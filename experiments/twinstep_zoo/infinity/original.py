"""Writes the transformer as the original's inference script loads it."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from twinstep import Facts
from twinstep.settings import to_dict
from twinstep.weights import Lazy, Tensors
from twinstep_zoo.infinity.released import FLATTENED, TRANSFORMER, UNTOLD
from twinstep_zoo.infinity.scales import SIDES
from twinstep_zoo.infinity.settings import Settings
from twinstep_zoo.infinity.text import BUILT_IN
from twinstep_zoo.infinity.tokenizer import original as tokenizer
from twinstep_zoo.infinity.tokenizer.released import TOKENIZER

_MODEL_TYPES = {
    (2048, 32, 16): ("infinity_2b", 8),
    (3584, 40, 28): ("infinity_8b", 8),
    (768, 12, 8): ("infinity_layer12", 4),
    (1152, 16, 12): ("infinity_layer16", 4),
    (1536, 24, 16): ("infinity_layer24", 4),
    (2080, 32, 20): ("infinity_layer32", 4),
    (2688, 40, 24): ("infinity_layer40", 4),
}
"""Maps width, depth and heads to the script's `model_type` and its number of chunks."""
_SIZES = {16: "0.06M", 32: "0.25M", 64: "1M"}
"""Maps a square picture's side in tokens to the script's `pn`."""
_TEXT_LENGTH = 512


def write_transformer(model: Settings, weights: Tensors, facts: Facts, folder: Path) -> None:
    """Writes the transformer, its tokenizer, and a card with the arguments for the script."""
    prefix = f"{TOKENIZER}."
    frozen = {n.removeprefix(prefix): each for n, each in weights.items() if n.startswith(prefix)}
    own = {name: each for name, each in weights.items() if not name.startswith(prefix)}
    file = folder / TRANSFORMER
    tokenizer.save(tokenizer.state_dict(original_names(own, model.depth, chunks_of(model))), file)
    vae = tokenizer.write_weights(model.tokenizer, frozen, folder)
    tokenizer.write_card(vae, {"tokenizer": to_dict(model.tokenizer)}, facts)
    settings = {key: to_dict(getattr(model, key)) for key in UNTOLD}
    arguments = script_arguments(model, facts) | {"model_path": file.name, "vae_path": vae.name}
    tokenizer.report(file, settings, facts, arguments, list(obstacles(model, facts)))


def chunks_of(model: Settings) -> int:
    """Returns the script's number of chunks. Other sizes get the most, up to 4, that divide."""
    fitting = max(count for count in range(1, 5) if not model.depth % count)
    return _MODEL_TYPES.get((model.width, model.depth, model.heads), ("", fitting))[1]


def original_names(weights: Tensors, depth: int, chunks: int) -> Tensors:
    """Renames the transformer's tensors, and adds the zeros that stand for its keys' biases."""
    found = {}
    for name, tensor in weights.items():
        for theirs, ours in FLATTENED.items():
            name = name.replace(ours, theirs)
        if name.startswith("blocks.") and chunks > 1:
            _, number, rest = name.split(".", 2)
            chunk, place = divmod(int(number), depth // chunks)
            name = f"block_chunks.{chunk}.module.{place}.{rest}"
        found[name] = tensor
        if name.endswith(".v_bias"):
            zeros = Lazy.of(np.zeros(tensor.shape, np.float32))
            found[name.removesuffix("v_bias") + "zero_k_bias"] = zeros
    return found


def script_arguments(model: Settings, facts: Facts) -> tokenizer.Arguments:
    """Returns the script's arguments, with None for one that has no value for this model."""
    return {
        "model_type": _MODEL_TYPES.get((model.width, model.depth, model.heads), (None, 0))[0],
        "checkpoint_type": "torch",
        "pn": _SIZES.get(_side(model, facts)),
        **tokenizer.script_arguments(model.tokenizer),
        "apply_spatial_patchify": int(model.patchify),
        "use_bit_label": int(model.labels == "bits"),
        "add_lvl_embeding_only_first_block": 1,
        "rope2d_each_sa_layer": 1,
        "rope2d_normalized_by_hw": 2,
        "text_encoder_ckpt": None if model.text_encoder == BUILT_IN else str(model.text_encoder),
        "text_channels": model.text_width,
    }


def obstacles(model: Settings, facts: Facts) -> Iterator[str]:
    """Yields each way in which the model differs from all that the script can build."""
    if (model.width, model.depth, model.heads) not in _MODEL_TYPES:
        known = ", ".join("/".join(map(str, each)) for each in _MODEL_TYPES)
        yield (
            f"No model_type has the width/depth/heads {model.width}/{model.depth}/{model.heads}. "
            f"They have: {known}."
        )
    if model.text_encoder == BUILT_IN:
        yield "The model reads Twinstep's built-in text encoder, and the script only a T5."
    elif model.pooling_heads != model.text_width // 128:
        yield f"The script pools text of width {model.text_width} with another number of heads."
    if model.text_length != _TEXT_LENGTH:
        yield f"model.text_length is {model.text_length}, and the script's is {_TEXT_LENGTH}."
    if (side := _side(model, facts)) not in _SIZES:
        yield f"The pictures have a side of {side} tokens, and pn gives 16, 32 or 64."
    elif model.max_scales and model.max_scales <= SIDES.index(side):
        yield f"The model has learned {model.max_scales} scales, and the script samples them all."
    if model.token_pixels != 16:
        yield f"A token covers {model.token_pixels} pixels a side, and the script's covers 16."
    yield from tokenizer.obstacles(model.tokenizer)


def _side(model: Settings, facts: Facts) -> int:
    return int(facts["image_size"][0]) // model.token_pixels
