"""Opens a pretrained model's weights, in one file or in shards, without reading their values."""

import json
from pathlib import Path

import numpy as np

from twinstep import UsageError
from twinstep.datasets import fingerprint
from twinstep.weights import Tensors, open_weights
from twinstep_zoo.huggingface.hub import located

KEY = "model.pretrained"
_FILES = ("model.safetensors", "pytorch_model.bin")
_VALUES_PER_AXIS = 16


def stored_tensors(name: str) -> Tensors:
    """Returns a folder's or a hub model's tensors by their stored names, after any download."""
    for file in _FILES:
        index = located(name, KEY) / f"{file}.index.json"
        wanted = _shards_in(index) if index.exists() else (file,)
        paths = [located(name, KEY, wanted) / each for each in wanted]
        if missing := next((each for each in paths if not each.is_file()), None):
            if index.exists():
                raise UsageError(f"{KEY}={name} lacks its shard {missing.name}.")
            continue
        return {n: each for path in paths for n, each in open_weights(str(path)).raw.items()}
    raise UsageError(f"{KEY}={name} has no weights: neither {' nor '.join(_FILES)}, nor shards.")


def digest_of(tensors: Tensors) -> str:
    """Fingerprints weights by a corner of each tensor, since all of them may be many gigabytes."""
    corners = (
        each.read([slice(_VALUES_PER_AXIS)] * len(each.shape)).astype(np.float32)
        for _, each in sorted(tensors.items())
    )
    return fingerprint(*corners)


def _shards_in(index: Path) -> tuple[str, ...]:
    try:
        return tuple(sorted(set(json.loads(index.read_bytes())["weight_map"].values())))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{index} is no index of shards: {error}") from None
