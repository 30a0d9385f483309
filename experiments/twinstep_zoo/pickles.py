"""Reads released weights, which are often PyTorch pickles, without running any code in them."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from twinstep import UsageError
from twinstep.errors import listing
from twinstep.weights import HUB, Lazy, Slices, Tensors, download, open_safetensors


def __getattr__(name: str) -> Any:
    """Forwards `Inert` when it is asked for, since its module imports torch."""
    if name != "Inert":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from twinstep_lightning.pickles import Inert

    return Inert


def read_pickle(path: Path) -> Any:
    """Returns what `torch.save` wrote. Objects of unknown classes come back as `Inert`."""
    from twinstep_lightning import pickles

    return pickles.read_pickle(path)


def as_tensors(state: Mapping[str, Any]) -> Tensors:
    """Returns a state dictionary's tensors as lazy float32 arrays, without its other entries."""
    return {
        name: Lazy(tuple(each.shape), functools.partial(_block, each))
        for name, each in state.items()
        if hasattr(each, "detach")
    }


def _block(tensor: Any, index: Slices) -> np.ndarray:
    return np.asarray(tensor.detach()[index].float().numpy())


def read_weights(path: Path, *places: str) -> Tensors:
    """Reads tensors as float32, from a safetensors file or a pickled state dictionary.

    In a pickle, the dictionary is looked for at each of `places` (nested keys such as
    `trainer/model`), then under `state_dict`, and then at the top level.
    """
    if path.suffix == ".safetensors":
        return {name: _widened(each) for name, each in open_safetensors(path)[0].items()}
    whole = read_pickle(path)
    for place in (*places, "state_dict", ""):
        state = whole
        for key in filter(None, place.split("/")):
            state = state.get(key) if isinstance(state, Mapping) else None
        if isinstance(state, Mapping) and (found := as_tensors(state)):
            return found
    raise UsageError(f"{path} holds no dictionary of tensors.")


def _widened(tensor: Lazy) -> Lazy:
    return Lazy(tensor.shape, lambda index: tensor.load(index).astype(np.float32))


def find_file(location: str, names: Sequence[str], key: str) -> Path:
    """Returns `location` if it is a file, or else the first of `names` that it contains.

    `location` may be a file, a folder or a hub repository. `key` names the setting in errors.
    """
    if not location.startswith(HUB) and not Path(location).is_dir():
        if not Path(location).is_file():
            raise UsageError(f"{key}={location} does not exist.")
        return Path(location)
    for name in names:
        try:
            folder = download(location, [name]) if location.startswith(HUB) else Path(location)
        except UsageError as error:
            raise UsageError(f"{key}={error}\nA local file or folder will do as well.") from None
        if (folder / name).is_file():
            return folder / name
    raise UsageError(f"{key}={location} has none of: {listing(names)}.")
