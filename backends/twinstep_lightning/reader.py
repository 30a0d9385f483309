"""Reads a torch.distributed.checkpoint as canonical tensors, without torch."""

import functools
import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from twinstep.contracts.tensors import Lazy, Slices, Tensors
from twinstep.model.tensor_files import open_safetensors

Piece = tuple[int, Lazy]
"""Holds the number of a shard's first row in the whole tensor, and the shard."""


def read(folder: Path, layout: dict[str, Any]) -> Tensors:
    pieces: dict[str, list[Piece]] = defaultdict(list)
    for path in sorted(folder.glob("*.safetensors")):
        tensors, metadata = open_safetensors(path)
        offsets = json.loads(metadata["DCP_SHARDING_INFO"])
        for name, tensor in tensors.items():
            pieces[name].append((sum(offsets[name]["saved_offsets"]), tensor))
    return {
        name: Lazy(
            tuple(shape), functools.partial(_joined, sorted(pieces[name], key=lambda p: p[0]))
        )
        for name, shape in layout["shapes"].items()
        if sum(math.prod(piece.shape) for _, piece in pieces[name]) >= math.prod(shape)
    }


def _joined(pieces: list[Piece], index: Slices) -> np.ndarray:
    """Reads a block of a tensor from its shards. FSDP splits only the first axis."""
    if len(pieces) == 1:
        return pieces[0][1].load(index)
    rows, *rest = index
    blocks = [
        piece.read([slice(max(0, rows.start - first), rows.stop - first), *rest])
        for first, piece in pieces
        if first < rows.stop and rows.start < first + piece.shape[0]
    ]
    return np.concatenate(blocks)
