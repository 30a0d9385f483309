"""Reads a small dictionary of float arrays that `torch.save` wrote, without importing torch.

This suits data with a file for each example, which loader workers read in runs of either backend.
The values may be tensors or NumPy arrays. Nothing that a file names is imported or called: each
known name gets a stand-in here, which only interprets bytes, and any other name is refused.
"""

import collections
import io
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from twinstep.images import Damaged, read_bytes

MOST_BYTES = 64 * 2**20
_STORAGES: dict[str, Any] = {
    "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "FloatStorage": np.float32,
    "DoubleStorage": np.float64,
}


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Returns the file's arrays by key, without its other entries, or raises `Damaged`."""
    content = read_bytes(path)
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(each.file_size for each in archive.infolist()) > MOST_BYTES:
                raise Damaged(f"holds more than {MOST_BYTES // 2**20} MiB")
            found = _Unpickler(archive).load()
        if not isinstance(found, dict):
            raise Damaged("holds no dictionary")
        values = {k: each.array if isinstance(each, _Array) else each for k, each in found.items()}
    except Damaged:
        raise
    except zipfile.BadZipFile:
        raise Damaged("is damaged, or is not the archive that torch.save writes") from None
    except Exception as error:  # A damaged pickle can raise anything.
        raise Damaged(f"is damaged ({type(error).__name__}: {error})") from None
    return {key: each for key, each in values.items() if isinstance(each, np.ndarray)}


class _Dtype:
    """Stands in for `numpy.dtype`, whose own state could declare bytes to be pointers."""

    def __init__(self, code: str, *_: object) -> None:
        if code not in ("f2", "f4", "f8"):
            raise Damaged(f"has an array of the type {code}, and not of floats")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """Stands in for an array, which a pickle first makes empty and then gives its state."""

    def __init__(self, array: np.ndarray | None = None) -> None:
        self.array = array

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, content = state
        self.array = _from_buffer(content, dtype, shape, "F" if is_fortran else "C").array


def _from_buffer(content: bytes, dtype: _Dtype, shape: Any, order: Any, axes: Any = None) -> _Array:
    flat = np.frombuffer(content, dtype.dtype)
    return _Array(flat.reshape(shape).transpose(axes) if axes else flat.reshape(shape, order=order))


def _tensor(storage: _Array, offset: int, shape: Any, strides: Any, *_: object) -> _Array:
    flat: Any = storage.array
    steps = [each * flat.itemsize for each in strides]
    # Unlike `as_strided`, this constructor checks that the view stays inside the buffer.
    view = np.ndarray(shape, flat.dtype, flat.tobytes(), offset * flat.itemsize, steps)
    if view.nbytes > MOST_BYTES:
        raise Damaged(f"holds more than {MOST_BYTES // 2**20} MiB")
    return _Array(view)


_STAND_INS: dict[str, Callable[..., Any]] = {
    "_codecs.encode": lambda text, _: text.encode("latin-1"),  # Protocol 2 stores bytes as text.
    "collections.OrderedDict": collections.OrderedDict,
    "numpy.dtype": _Dtype,
    "numpy.ndarray": lambda: None,
    "numpy._core.multiarray._reconstruct": lambda *_: _Array(),
    "numpy._core.numeric._frombuffer": _from_buffer,
    "torch._utils._rebuild_tensor_v2": _tensor,
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive, self._folder = archive, archive.namelist()[0].partition("/")[0]
        super().__init__(io.BytesIO(self._member("data.pkl")))

    def _member(self, name: str) -> bytes:
        return self._archive.read(f"{self._folder}/{name}")

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGES:
            return name
        known = _STAND_INS.get(f"{module}.{name}".replace("numpy.core.", "numpy._core."))
        if known is None:
            raise Damaged(f"holds a {module}.{name}, and only arrays of floats are loaded")
        # A pickle can assign to whatever it is given, so it never gets the shared object.
        return lambda *arguments: known(*arguments)

    def persistent_load(self, identity: Any) -> _Array:
        _, kind, key, *_ = identity
        has_order = f"{self._folder}/byteorder" in self._archive.namelist()
        flat = np.frombuffer(self._member(f"data/{key}"), _STORAGES[kind])
        return _Array(
            flat.byteswap() if has_order and self._member("byteorder") == b"big" else flat
        )
