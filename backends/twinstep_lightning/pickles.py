"""Reads what `torch.save` wrote, such as a Lightning checkpoint, without running any code in it.

torch's `weights_only` loader refuses most checkpoints whose hyperparameters hold objects. The
unpickler here imports nothing that a file names, and puts an inert object in the place of each.
"""

import argparse
import collections
import functools
import pickle
import re
import types
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from twinstep.contracts.tensors import Lazy, Slices, Tensors
from twinstep.errors import UsageError

_PLACES = ("state_dict", "model_state_dict", "model")
_ZIP_SIGNATURE = b"PK\x03\x04"


class Inert:
    """Replaces an object of an unknown class in a pickle. It only holds the pickled attributes."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)

    def __call__(self, *arguments: Any, **options: Any) -> "Inert":
        return Inert()

    # A pickle fills subclasses of `dict`, `list` and `set` through these.
    __setitem__ = append = extend = add = __call__


def _stand_in(*_: Any) -> type:
    """Makes a new class each time, because a pickle can assign to a class's attributes."""
    return type("Inert", (Inert,), {})


def _tensor(storage: Any, offset: int, size: Any, stride: Any, dtype: Any = None) -> torch.Tensor:
    whole = torch.empty(0, dtype=torch.uint8).set_(storage.untyped())
    return whole.view(dtype or storage.dtype).as_strided(size, stride, offset)


_REBUILDERS: dict[str, Any] = {
    "torch._utils._rebuild_tensor_v2": lambda *parts: _tensor(*parts[:4]),
    "torch._utils._rebuild_tensor_v3": lambda *parts: _tensor(*parts[:4] + parts[6:7]),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, parts, state: rebuild(*parts),
    "torch.Size": torch.Size,
    "collections.OrderedDict": collections.OrderedDict,
    "argparse.Namespace": argparse.Namespace,
    "builtins.set": set,
    "builtins.getattr": _stand_in,  # This is how a pickle names a nested class.
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("__builtin__", "builtins")
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if name == "UntypedStorage":
            return types.SimpleNamespace(dtype=torch.uint8)
        if (known := _REBUILDERS.get(f"{module}.{name}")) is None:
            return _stand_in()
        # A pickle can assign to whatever it is given, so it never gets the shared object.
        if known is argparse.Namespace:
            return type(name, (known,), {})
        return lambda *arguments: known(*arguments)


def read_pickle(path: Path) -> Any:
    """Returns what `torch.save` wrote. Objects of unknown classes come back as `Inert`."""
    try:
        with path.open("rb") as file:
            is_archive = file.read(4) == _ZIP_SIGNATURE
        if is_archive:
            return _read_archive(path)
        # The format before torch 1.6 does more than unpickle, so it gets torch's own guard.
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, "cpu", weights_only=True)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror or error}.") from None
    except zipfile.BadZipFile:
        raise UsageError(f"{path} is cut short or damaged. Copy or download it again.") from None
    except UsageError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        # torch's own message opens with the advice to turn the protection off.
        reason = re.search(r"WeightsUnpickler error:\s*(.*)", str(error))
        cause = reason[1] if reason else str(error).partition("\n")[0] or "it ends early"
        raise UsageError(f"{path} is not a PyTorch file that loads safely: {cause}") from None


def _read_archive(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        # torch would map a compressed member's bytes as they are.
        mapped = all(each.compress_type == zipfile.ZIP_STORED for each in archive.infolist())
    restricted: Any = types.SimpleNamespace(__name__=__name__, Unpickler=_Unpickler)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "TypedStorage is deprecated")
        # torch gives this warning before it hands the file to a loader that runs its code.
        warnings.filterwarnings("error", ".*looks like a TorchScript archive")
        try:
            return torch.load(path, "cpu", restricted, weights_only=False, mmap=mapped)
        except UserWarning:
            raise UsageError(
                f"{path} is a TorchScript program. Save its state_dict() with torch.save."
            ) from None


def read_state_dicts(path: Path) -> tuple[Tensors, Tensors | None]:
    """Returns a checkpoint's or a state dictionary's weights, and their average if it has one."""
    whole = read_pickle(path)
    if not isinstance(whole, Mapping):
        raise UsageError(
            f"{path} holds an object, such as a whole module, and no dictionary of tensors. Save "
            "the module's state_dict() instead."
        )
    states = (_tensors(each) for each in (*map(whole.get, _PLACES), whole))
    if not (state := next(filter(None, states), None)):
        raise UsageError(f"{path} holds no dictionary of tensors.")
    # Lightning's `WeightAveraging` makes the average the `state_dict`, and keeps the weights here.
    raw = _tensors(whole.get("current_model_state"))
    return (raw, state) if raw else (state, None)


def _tensors(state: Any, prefix: str = "", depth: int = 3) -> Tensors:
    """Returns the tensors of nested dictionaries by dotted name, as an uncompiled module's."""
    found = {}
    for key, each in state.items() if isinstance(state, Mapping) and depth else ():
        name = f"{prefix}{key}".replace("_orig_mod.", "")
        if isinstance(each, torch.Tensor):
            found[name] = Lazy(tuple(each.shape), functools.partial(_block, each))
        found |= _tensors(each, f"{name}.", depth - 1)
    return found


def _block(tensor: torch.Tensor, index: Slices) -> np.ndarray:
    block = tensor[index]
    is_narrow = block.is_floating_point() and block.itemsize < 4  # NumPy lacks most of these.
    return (block.float() if is_narrow else block).numpy(force=True)
