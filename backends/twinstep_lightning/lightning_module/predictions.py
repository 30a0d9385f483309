"""Writes what `predict_step` returned for each batch to one file."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device

from twinstep.contracts.trees import flattened, readable
from twinstep.errors import UsageError


def on_host(output: Any) -> Any:
    return move_data_to_device(output, "cpu")


def write_predictions(outputs: list[Any], path: Path) -> None:
    """Writes a `.pt` file with the list, or joins the batches for a `.npy` or `.npz` file."""
    if path.suffix == ".pt":
        torch.save(outputs, path)
        return
    batches = [flattened(each) for each in outputs]
    try:
        joined: dict[str, Any] = {
            name: np.concatenate([_array(b[name]) for b in batches]) for name in batches[0]
        }
    except (ValueError, KeyError) as error:
        raise UsageError(
            f"The batches' outputs cannot be joined ({error}). Write a .pt file."
        ) from None
    if path.suffix == ".npz":
        np.savez(path, **{readable(name): each for name, each in joined.items()})
    elif len(joined) == 1:
        np.save(path, *joined.values())
    else:
        raise UsageError(f"predict_step returns {len(joined)} arrays. Write a .npz or a .pt file.")


def _array(value: Any) -> np.ndarray:
    return np.asarray(value.float() if getattr(value, "dtype", None) is torch.bfloat16 else value)
