"""Reads the original's tokenizer files, and infers the architecture from the tensors' shapes."""

import functools
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from twinstep import UsageError
from twinstep.weights import Shape, Tensors, require_fit
from twinstep_zoo.infinity.tokenizer.shape import TokenizerShape
from twinstep_zoo.pickles import read_weights

PARTS = ("encoder.", "decoder.")


def read_tokenizer(file: Path) -> tuple[TokenizerShape, Tensors]:
    weights = {
        re.sub(r"(\.conv|\.norm)+(?=\.\w+$)", "", name): each
        for name, each in read_weights(file, "vae").items()
        if name.startswith(PARTS)
    }
    try:
        shape = _shape({name: each.shape for name, each in weights.items()})
    except KeyError as error:
        raise UsageError(f"{file} is not an Infinity tokenizer: it lacks {error}.") from None
    from twinstep_zoo.infinity.tokenizer.flax_autoencoder import Autoencoder

    require_shapes(weights, functools.partial(Autoencoder, shape), file)
    return shape, weights


def require_shapes(weights: Tensors, build: Callable[[Any], Any], file: Path) -> None:
    from twinstep_jax.modules import parameter_shapes

    require_fit(weights, parameter_shapes(build), f"The weights in {file}")


def count(shapes: Mapping[str, Any], prefix: str) -> int:
    """Counts the entries of the module list whose parameter names start with `prefix`."""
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
