"""Exports: safetensors and JSON, the same from either backend."""

import json
import math
import struct
from pathlib import Path
from typing import Any

import numpy as np

from twinstep.errors import UsageError
from twinstep.model.tensors import Tensors, under
from twinstep.runs import files
from twinstep.runs.checkpoints import Checkpoint
from twinstep.terminal import pasteable

CARD, RAW, EMA = "model.json", "model.safetensors", "ema.safetensors"


def split_weights(state: Tensors) -> tuple[Tensors, Tensors | None]:
    """The raw and the averaged weights. Statistics are not averaged, so both have the same."""
    raw, averaged = under("model", state), under("ema", state)
    return raw, raw | averaged if averaged else None


def export_checkpoint(checkpoint: Checkpoint, target: Path) -> None:
    manifest = checkpoint.manifest()
    card = {"step": manifest["step"], **manifest["card"]}
    write_export(target, card, *split_weights(checkpoint.state()))


def write_export(target: Path, card: dict[str, Any], raw: Tensors, ema: Tensors | None) -> None:
    foreign = {p.name for p in target.iterdir()} - {CARD, RAW, EMA} if target.is_dir() else set()
    if foreign or target.is_file():
        raise UsageError(
            f"{pasteable(target)} holds something other than an export, and is left as it is. "
            "Name a new or empty folder."
        )
    partial = target.with_name(f".{target.name}.partial")
    files.remove(partial)
    partial.mkdir(parents=True)
    try:
        write_safetensors(partial / RAW, raw)
        if ema:
            write_safetensors(partial / EMA, ema)
        files.write_json(partial / CARD, {"format_version": files.FORMAT_VERSION, **card})
        files.replace_folder(partial, target)
    finally:
        files.remove(partial)


def write_safetensors(path: Path, tensors: Tensors) -> None:
    """Holds one tensor at a time. The library's writer wants them all in memory at once."""
    header: dict[str, Any] = {}
    names = sorted(tensors)
    # Types are known only once a tensor is read, so the header gets room and is written last.
    longest = {"dtype": "BOOL", "data_offsets": [2**63] * 2}
    room = len(json.dumps({name: longest | {"shape": tensors[name].shape} for name in names}))
    room = 8 * math.ceil(room / 8)
    with path.open("wb") as file:
        file.seek(8 + room)
        for name in names:
            array, start = tensors[name].read(), file.tell() - 8 - room
            file.write(array.reshape(-1).view(np.uint8).data)
            offsets = [start, start + array.nbytes]
            header[name] = {"dtype": _code(array), "data_offsets": offsets, "shape": array.shape}
        file.seek(0)
        file.write(struct.pack("<Q", room) + json.dumps(header).encode().ljust(room))
    files.sync(path)


def _code(array: np.ndarray) -> str:
    special = {"bool": "BOOL", "bfloat16": "BF16"}
    return special.get(array.dtype.name, f"{array.dtype.kind.upper()}{8 * array.itemsize}")
