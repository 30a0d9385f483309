"""Writes the tokenizer as the original loads it, and the card that goes with an exported file."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from twinstep import Facts, terminal
from twinstep.files import write_text
from twinstep.settings import to_dict
from twinstep.weights import Tensors
from twinstep_zoo.infinity.tokenizer.released import CARD_KEY, PARTS
from twinstep_zoo.infinity.tokenizer.shape import TokenizerShape

Arguments = dict[str, str | int | None]

_BITS = (14, 16, 18, 20, 24, 32, 64)
_LEVELS = ((1, 2, 4, 4, 4), (1, 2, 4, 4))


def write_tokenizer(shape: TokenizerShape, weights: Tensors, facts: Facts, folder: Path) -> None:
    file = write_weights(shape, weights, folder)
    arguments = script_arguments(shape) | {"vae_path": file.name}
    report(file, {"tokenizer": to_dict(shape)}, facts, arguments, list(obstacles(shape)))


def write_weights(shape: TokenizerShape, weights: Tensors, folder: Path) -> Path:
    """Writes the encoder and the decoder, and returns the file. A discriminator is left out."""
    import torch

    state = state_dict({_nested(n): each for n, each in weights.items() if n.startswith(PARTS)})
    # The original holds its quantiser under two names, each with the place values of the bits.
    places = np.uint64(1) << np.arange(shape.bits, dtype=np.uint64)[::-1]
    for name in ("quantize", "quantizer"):
        state[f"{name}.lfq.mask"] = torch.tensor(places.astype(np.int64))
    save({"vae": state}, file := folder / f"infinity_vae_d{shape.bits}.pth")
    return file


def _nested(name: str) -> str:
    """Adds the levels of the original's wrappers around convolutions and normalisations."""
    layer, _, leaf = name.rpartition(".")
    if re.search(r"\.norm\w*$", layer):
        return f"{layer}.norm.{leaf}"
    return f"{layer}{'.conv' * (2 if layer.endswith('sample') else 1)}.{leaf}"


def state_dict(weights: Tensors) -> dict[str, Any]:
    import torch

    return {
        n: torch.from_numpy(t.read().astype(np.float32, copy=False)) for n, t in weights.items()
    }


def save(state: Mapping[str, Any], file: Path) -> None:
    import torch

    with file.open("wb") as stream:
        torch.save(state, stream)


def script_arguments(shape: TokenizerShape) -> Arguments:
    return {"vae_type": shape.bits, "apply_spatial_patchify": int(shape.stride == 8)}


def obstacles(shape: TokenizerShape) -> Iterator[str]:
    """Yields each way in which the tokenizer differs from all that the script can build."""
    if shape.bits not in _BITS:
        yield f"The tokenizer has {shape.bits} bits, and vae_type is one of {list(_BITS)}."
    known = [TokenizerShape(encoder_mult=each, decoder_mult=each) for each in _LEVELS]
    if replace(shape, bits=TokenizerShape.bits) not in known:
        yield (
            "The script's tokenizers have 128 base_channels, 2 res_blocks, 32 groups, and the "
            f"multipliers {list(_LEVELS[0])} or {list(_LEVELS[1])}. This one has {to_dict(shape)}."
        )


def report(
    file: Path,
    settings: Mapping[str, Any],
    facts: Facts,
    arguments: Arguments,
    found: Sequence[str],
) -> None:
    """Writes the card, and prints the script's arguments or else the obstacles `found`."""
    if found:
        write_card(file, settings, facts, obstacles=found)
        heading = (
            f"THE ORIGINAL'S SCRIPT CANNOT USE {file.name} until its code is changed. It may load "
            "the file without an error, and then draw noise."
        )
        terminal.warn("\n  ".join([heading, *found]))
        return
    write_card(file, settings, facts, arguments=arguments)
    words = shlex.join(f"--{key}={value}" for key, value in arguments.items())
    terminal.say(f"From the new folder, the original's tools/run_infinity.py needs: {words}")


def write_card(file: Path, settings: Mapping[str, Any], facts: Facts, **entries: Any) -> None:
    """Writes beside `file` the settings that its tensors cannot tell, for `convert` to read."""
    card = {**entries, CARD_KEY: {"model": settings, "facts": dict(facts)}}
    write_text(file.with_suffix(".json"), json.dumps(card, indent=2) + "\n")
