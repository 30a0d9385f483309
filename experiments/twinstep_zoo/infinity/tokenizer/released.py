"""The original's tokenizer files, whose shape is read off their tensors."""

import functools
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from twinstep import UsageError
from twinstep.model.tensors import Lazy, Shape, Tensors, open_safetensors, require_fit
from twinstep_zoo.infinity.tokenizer.shape import TokenizerShape
from twinstep_zoo.pickles import as_tensors, read_pickle

PARTS = ("encoder.", "decoder.")


def read_state(file: Path, *places: str) -> Tensors:
    """The tensors at the first of `places` that a pickle has, as in `trainer/gpt_fsdp`."""
    if file.suffix == ".safetensors":
        return {name: _widened(each) for name, each in open_safetensors(file)[0].items()}
    whole = read_pickle(file)
    for place in (*places, ""):
        state = whole
        for key in filter(None, place.split("/")):
            state = state.get(key) if isinstance(state, Mapping) else None
        if isinstance(state, Mapping) and (found := as_tensors(state)):
            return found
    raise UsageError(f"{file} holds no dictionary of tensors.")


def _widened(tensor: Lazy) -> Lazy:
    return Lazy(tensor.shape, lambda index: tensor.load(index).astype("float32"))


def read_tokenizer(file: Path) -> tuple[TokenizerShape, Tensors]:
    weights = {
        re.sub(r"(\.conv|\.norm)+(?=\.\w+$)", "", name): each
        for name, each in read_state(file, "vae").items()
        if name.startswith(PARTS)
    }
    try:
        shape = _shape({name: each.shape for name, each in weights.items()})
    except KeyError as error:
        raise UsageError(f"{file} is no tokenizer of Infinity: it lacks {error}.") from None
    from twinstep_zoo.infinity.tokenizer.flax_autoencoder import Autoencoder

    require_shapes(weights, functools.partial(Autoencoder, shape), file)
    return shape, weights


def require_shapes(weights: Tensors, build: Callable[[Any], Any], file: Path) -> None:
    from twinstep_jax.modules import parameter_shapes

    require_fit(weights, parameter_shapes(build), f"The weights in {file}")


def count(shapes: Mapping[str, Any], prefix: str) -> int:
    """The length of the list of modules whose names start with `prefix`."""
    return len(
        {name.removeprefix(prefix).split(".")[0] for name in shapes if name.startswith(prefix)}
    )


def _shape(shapes: Mapping[str, Shape]) -> TokenizerShape:
    base = shapes["encoder.conv_in.weight"][0]

    def multipliers(prefix: str) -> tuple[int, ...]:
        levels = range(count(shapes, prefix))
        return tuple(shapes[f"{prefix}{n}.block.0.conv1.weight"][0] // base for n in levels)

    return TokenizerShape(
        bits=shapes["encoder.conv_out.weight"][0],
        base_channels=base,
        encoder_mult=multipliers("encoder.down."),
        decoder_mult=multipliers("decoder.up."),
        res_blocks=count(shapes, "encoder.down.0.block."),
    )
