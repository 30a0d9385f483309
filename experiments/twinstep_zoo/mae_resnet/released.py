"""Reads the original's weights: a Flax parameter tree in msgpack, beside a `metadata.json`."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from twinstep import UsageError
from twinstep.settings import flatten

WEIGHTS, METADATA = "ema_params.msgpack", "metadata.json"
_UP_BLOCKS = {"43": 0, "32": 1, "21": 2, "10": 3}


def canonical_name(released: str) -> str:
    name = released.replace("/", ".").replace("concat_norm_fn", "concat_norm")
    name = re.sub(r"stages_(\d+)\.layers_", lambda m: f"layer{int(m[1]) + 1}.blocks.", name)
    name = re.sub(r"(layer\d)_norm", r"\1.norm", name)
    name = re.sub(r"\.up(43|32|21|10)\.", lambda m: f".ups.{_UP_BLOCKS[m[1]]}.", name)
    return re.sub(r"\.(kernel|scale)$", ".weight", name)


def canonical_weights(released: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    def laid_out(array: np.ndarray) -> np.ndarray:
        return np.moveaxis(array, (-1, -2), (0, 1)) if array.ndim > 1 else array

    return {
        canonical_name(name): laid_out(np.asarray(array, np.float32))
        for name, array in released.items()
    }


def read_release(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Returns a release's settings and canonical weights, given its folder or either file."""
    from flax.serialization import msgpack_restore

    folder = path if path.is_dir() else path.parent
    file = path if path.suffix == ".msgpack" else folder / WEIGHTS
    try:
        settings = json.loads((folder / METADATA).read_text("utf-8-sig"))["model_config"]
        tree = msgpack_restore(file.read_bytes())
        return dict(settings), canonical_weights(flatten(tree.get("params", tree)))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(
            f"{path} is not a MAE-ResNet release, which is {WEIGHTS} with a {METADATA} that has "
            f"`model_config`: {type(error).__name__}: {error}"
        ) from None
