"""Reads SpliceAI's Keras files. The user supplies them, as their licence prevents bundling."""

import json
from pathlib import Path

import numpy as np

from twinstep import UsageError
from twinstep_zoo.splice.data.hdf5 import open_hdf5

WINDOW = 5000
"""Gives the number of positions in the windows that the released models were trained on."""
_CONV = {"kernel": "weight", "bias": "bias"}
_NORM = {
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


def names(units: int, group: int) -> dict[str, str]:
    """Maps Keras's `layer/tensor` names to canonical ones.

    Keras numbers the layers of each kind in the order in which they are used.
    """
    convs, norms = ["trunk.init_conv", "trunk.init_skip"], []
    for number in range(units):
        convs += [f"trunk.units.{number}.conv{n}" for n in (1, 2)]
        norms += [f"trunk.units.{number}.norm{n}" for n in (1, 2)]
        if (number + 1) % group == 0 or number + 1 == units:
            convs.append(f"trunk.skips.{number // group}")
    kinds = [("conv1d", [*convs, "head"], _CONV), ("batch_normalization", norms, _NORM)]
    return {
        f"{kind}_{number}/{theirs}": f"{layer}.{ours}"
        for kind, layers, tensors in kinds
        for number, layer in enumerate(layers, 1)
        for theirs, ours in tensors.items()
    }


def is_keras(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() in (".h5", ".hdf5") or file.read(4) == b"\x89HDF"


def read(path: Path, group: int) -> tuple[dict[str, np.ndarray], int, list[tuple[int, int]]]:
    """Returns the canonical weights, the width, and each unit's kernel size and dilation."""
    with open_hdf5(path) as file:
        try:
            described = json.loads(file.attrs["model_config"])["config"]["layers"]
            layers = {each["name"]: each["config"] for each in described}
            known = names(sum(name.startswith("batch_norm") for name in layers) // 2, group)
            weights = {
                ours: np.array(file[f"model_weights/{theirs.split('/')[0]}/{theirs}:0"]).T
                for theirs, ours in known.items()
            }
            firsts = [layers[k.split("/")[0]] for k, v in known.items() if "conv1.weight" in v]
            units = [(each["kernel_size"][0], each["dilation_rate"][0]) for each in firsts]
            width = weights["trunk.units.0.conv1.weight"].shape[0]
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(
                f"{path} is not one of SpliceAI's Keras models ({error}). They are "
                "spliceai/models/spliceai1.h5 to spliceai5.h5 in the Python package `spliceai`."
            ) from None
    return weights, width, units
