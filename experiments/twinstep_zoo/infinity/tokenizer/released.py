"""Reads the original's tokenizer files, and infers the architecture from the tensors' shapes."""

import functools
import json
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from twinstep import Facts, UsageError, terminal
from twinstep.weights import Shape, Tensors, require_fit
from twinstep_zoo.infinity.tokenizer.shape import TokenizerShape
from twinstep_zoo.pickles import read_weights

PARTS = ("encoder.", "decoder.")
TOKENIZER = "tokenizer"
"""Names the tokenizer among the transformer's tensors and settings."""
TOKENIZERS = "infinity_vae*"
CARD_KEY = "twinstep"


class Card(NamedTuple):
    """Holds what `export --format original` has noted beside a file. A release has neither."""

    model: dict[str, Any]
    facts: Facts


def card_beside(file: Path) -> Card:
    if not (file.is_file() and (path := file.with_suffix(".json")).is_file()):
        return Card({}, {})
    try:
        noted = json.loads(path.read_bytes()).get(CARD_KEY, {"model": {}, "facts": {}})
        return Card(dict(noted["model"]), dict(noted["facts"]))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise UsageError(f"{path} is damaged. Export again, or move that file away.") from None


def tokenizers_in(folder: Path) -> list[Path]:
    found = sorted(folder.glob(TOKENIZERS))
    return [each for each in found if each.is_file() and each.suffix != ".json"]


def tokenizer_at(path: Path) -> Path:
    """Returns `path` if it is a file, and otherwise the one tokenizer in that folder."""
    if len(found := tokenizers_in(path) if path.is_dir() else [path]) != 1:
        raise UsageError(f"{path} has {len(found)} files {TOKENIZERS}. Name the tokenizer's file.")
    return found[0]


def read_tokenizer(file: Path, groups: int | None = None) -> tuple[TokenizerShape, Tensors]:
    """Reads a tokenizer. No tensor tells its `groups`, which its card does, or else the caller."""
    groups = card_beside(file).model.get("tokenizer", {}).get("groups", groups)
    weights = {
        re.sub(r"(\.conv|\.norm)+(?=\.\w+$)", "", name): each
        for name, each in read_weights(file, "vae").items()
        if name.startswith(PARTS)
    }
    try:
        shape = _shape({name: each.shape for name, each in weights.items()}, groups)
    except KeyError as error:
        raise UsageError(f"{file} is not an Infinity tokenizer: it lacks {error}.") from None
    from twinstep_zoo.infinity.tokenizer.flax_autoencoder import Autoencoder

    require_shapes(weights, functools.partial(Autoencoder, shape), file)
    return shape, weights


def embedded(tokenizer: Tensors) -> Tensors:
    return {f"{TOKENIZER}.{name}": each for name, each in tokenizer.items()}


def require_shapes(weights: Tensors, build: Callable[[Any], Any], file: Path) -> None:
    from twinstep_jax.modules import parameter_shapes

    require_fit(weights, parameter_shapes(build), f"The weights in {file}")


def count(shapes: Mapping[str, Any], prefix: str) -> int:
    """Counts the entries of the module list whose parameter names start with `prefix`."""
    return len(
        {name.removeprefix(prefix).split(".")[0] for name in shapes if name.startswith(prefix)}
    )


def _shape(shapes: Mapping[str, Shape], groups: int | None) -> TokenizerShape:
    base = shapes["encoder.conv_in.weight"][0]
    assumed = math.gcd(base, TokenizerShape.groups)
    if not groups and assumed != TokenizerShape.groups:
        terminal.warn(
            f"The tokenizer's {base} channels cannot have the original's 32 groups, so {assumed} "
            "are assumed. Give the true number as model.tokenizer.groups=…"
        )

    def multipliers(prefix: str) -> tuple[int, ...]:
        levels = range(count(shapes, prefix))
        return tuple(shapes[f"{prefix}{n}.block.0.conv1.weight"][0] // base for n in levels)

    return TokenizerShape(
        bits=shapes["encoder.conv_out.weight"][0],
        base_channels=base,
        encoder_mult=multipliers("encoder.down."),
        decoder_mult=multipliers("decoder.up."),
        res_blocks=count(shapes, "encoder.down.0.block."),
        groups=groups or assumed,
    )
