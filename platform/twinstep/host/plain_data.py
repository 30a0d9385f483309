"""Stores plain data, which is numbers, text, arrays and containers of them, as bytes.

The format is pickle, held to these types in both directions, so that reading runs no code.
"""

import base64
import collections
import io
import pickle
import sys
from typing import Any

import numpy as np

from twinstep.errors import UsageError

_BUILT_IN = (bool, dict, float, int, list, range, set)
_COLLECTIONS = ("Counter", "OrderedDict", "defaultdict", "deque")
_CLASSES = {
    (each.__module__, each.__name__): each
    for each in (*_BUILT_IN, *(getattr(collections, name) for name in _COLLECTIONS))
}


class _NotPlain(Exception):
    pass


def encoded(value: Any) -> bytes | None:
    """Returns the bytes of a value, or None if any part of it is not plain data."""
    try:
        _Writer(file := io.BytesIO(), protocol=4).dump(value)
    except _NotPlain:
        return None
    return file.getvalue()


def decoded(content: bytes, device: Any = "cpu") -> Any:
    """Undoes `encoded`. The torch tensors that were on an accelerator go to `device`."""
    reader = _Reader(io.BytesIO(content))
    reader.device = device
    return reader.load()


def as_text(value: Any) -> str | None:
    """Returns what `encoded` does, in a form that JSON can hold."""
    content = encoded(value)
    return None if content is None else base64.b64encode(content).decode()


def from_text(text: str) -> Any:
    return decoded(base64.b64decode(text))


class _Writer(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return kind, value.dtype.str, value.shape, value.tobytes()
        if (torch := sys.modules.get("torch")) and type(value) is torch.Tensor:
            if value.layout != torch.strided or value.is_meta:
                raise _NotPlain
            flat = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            dtype = str(value.dtype).removeprefix("torch.")
            content = flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""
            return "cpu" if value.is_cpu else "device", dtype, tuple(value.shape), content
        return None

    def reducer_override(self, value: Any) -> Any:
        if (value if isinstance(value, type) else type(value)) not in _CLASSES.values():
            raise _NotPlain
        return NotImplemented


class _Reader(pickle.Unpickler):
    device: Any

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _CLASSES:
            raise UsageError(f"The stored state names {module}.{name}, which is not plain data.")
        return _CLASSES[module, name]

    def persistent_load(self, description: Any) -> Any:
        kind, dtype, shape, content = description
        if kind in ("array", "scalar"):
            array = np.frombuffer(content, dtype).reshape(shape).copy()
            return array if kind == "array" else array[()]
        torch = sys.modules["torch"]
        tensor = torch.empty(shape, dtype=getattr(torch, dtype))
        if content:
            tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(content, np.uint8)
        return tensor.to(self.device) if kind == "device" else tensor
