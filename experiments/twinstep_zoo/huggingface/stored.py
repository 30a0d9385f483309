"""Opens a pretrained model's weights, in one file or in shards, without reading their values."""

import json
from pathlib import Path

from twinstep import UsageError
from twinstep.weights import Tensors, open_weights
from twinstep_zoo.huggingface.hub import located

KEY = "model.pretrained"
_FILES = ("model.safetensors", "pytorch_model.bin")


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


def _shards_in(index: Path) -> tuple[str, ...]:
    try:
        return tuple(sorted(set(json.loads(index.read_bytes())["weight_map"].values())))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{index} is no index of shards: {error}") from None
