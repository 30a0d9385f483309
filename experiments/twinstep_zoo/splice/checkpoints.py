"""Reads the Flax checkpoints of the JAX port, and the settings that their shapes tell."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from twinstep import UsageError, terminal
from twinstep.settings import flatten

_RENAMED = {
    r"^(params|batch_stats)\.(transformer\.(?!layers))?": "",
    r"^transformer\.layers_": "blocks.",
    "cross_attention": "attention",
    r"mlp\.layers_0": "mlp_in",
    r"mlp\.layers_2": "mlp_out",
    r"^residual(\d+)": r"trunk.units.\1",
    r"net\.layers_0": "norm1",
    r"net\.layers_2": "conv1",
    r"net\.layers_3": "norm2",
    r"net\.layers_5": "conv2",
    r"^dense(\d+)": r"trunk.skips.\1",
    "^init_": "trunk.init_",
    "cls_final": "head",
    "(kernel|scale)$": "weight",
    r"\.(mean|var)$": r".running_\1",
}


@dataclass(frozen=True)
class Checkpoint:
    file: Path
    weights: dict[str, np.ndarray]
    """Holds the weights in float32, by canonical name."""
    settings: dict[str, Any]
    """Holds the model's settings, as far as names and shapes tell them."""
    positions: int | None
    """Gives a transformer's window plus its context. A CNN has None."""


def canonical_name(theirs: str) -> str:
    name = theirs.replace("/", ".")
    for pattern, ours in _RENAMED.items():
        name = re.sub(pattern, ours, name)
    return name


def read(path: Path) -> Checkpoint:
    """Reads a checkpoint, or the one of the highest epoch in a run or in its `checkpoints`."""
    from flax.serialization import msgpack_restore

    file = _latest(path) if path.is_dir() else path
    try:
        tree = msgpack_restore(file.read_bytes())
        stored = flatten({"params": tree["params"], "batch_stats": tree.get("batch_stats") or {}})
        stored = {
            n: np.asarray(a, np.float32) for n, a in stored.items() if not isinstance(a, dict)
        }
        weights = {canonical_name(name): _laid_out(name, each) for name, each in stored.items()}
        positions = weights["pos_embedding"].shape[1] if "pos_embedding" in weights else None
        return Checkpoint(file, weights, _settings(stored, weights), positions)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UsageError(
            f"{file} is not one of SpliceAI's Keras models, nor a whole checkpoint of the port, "
            f"which is a msgpack file with `params` ({type(error).__name__}: {str(error)[:80]})."
        ) from None


def _latest(folder: Path) -> Path:
    inner = folder / "checkpoints" if (folder / "checkpoints").is_dir() else folder
    epochs = {
        int(found[1]): each
        for each in inner.iterdir()
        if (found := re.fullmatch(r"checkpoint_(\d+)", each.name))
    }
    if not epochs:
        raise UsageError(
            f"{inner} has no file checkpoint_EPOCH. Name a run of the port, one of its "
            "checkpoints, or one of SpliceAI's .h5 files."
        )
    terminal.say(f"Reading the highest epoch: {terminal.pasteable(epochs[max(epochs)])}")
    return epochs[max(epochs)]


def _laid_out(name: str, array: np.ndarray) -> np.ndarray:
    """Joins attention's heads into one axis, and puts a kernel's output channels first."""
    if "attention" in name and name.endswith("bias"):
        return array.ravel()
    if "attention" in name:
        array = array.reshape(array.shape[-1] if ".out." in name else len(array), -1)
    return array.T if name.endswith("kernel") else array


def _settings(
    stored: Mapping[str, np.ndarray], weights: Mapping[str, np.ndarray]
) -> dict[str, Any]:
    def count(pattern: str) -> int:
        return sum(bool(re.fullmatch(pattern, name)) for name in weights)

    units = range(count(r"trunk\.units\.\d+\.conv1\.weight"))
    settings = {
        "width": weights["head.weight"].shape[1],
        "kernel_sizes": [weights[f"trunk.units.{n}.conv1.weight"].shape[2] for n in units],
    }
    if "pos_embedding" not in weights:
        return settings | {"variant": "port"}
    queries = [each for name, each in stored.items() if name.endswith("query.kernel")]
    return settings | {
        "blocks": count(r"blocks\.\d+\.ln1\.weight"),
        "heads": queries[0].shape[1],
        "perceiver": any("cross_attention" in name for name in stored),
    }
