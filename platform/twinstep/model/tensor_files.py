"""Reads and writes safetensors files, one tensor at a time."""

import functools
import json
import math
import struct
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from twinstep.contracts.tensors import Lazy, Slices, Tensors
from twinstep.errors import UsageError
from twinstep.host import files

_DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "F16": "<f2", "F32": "<f4", "F64": "<f8"} | {
    f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)
}


def open_safetensors(path: Path) -> tuple[Tensors, dict[str, str]]:
    """Returns a safetensors file's tensors, which are read on demand, and its metadata.

    Raises `UsageError` if the file is unreadable. The safetensors library only checks the file.
    Twinstep reads the tensors itself, because the library parses the whole header whenever it opens
    a file, and the pages of a file that it keeps open count as this process's memory.
    """
    try:
        with safe_open(path, framework="numpy") as checked, path.open("rb") as file:
            names, metadata = checked.keys(), checked.metadata() or {}
            header, start = (
                json.loads(file.read(int.from_bytes(file.read(8), "little"))),
                file.tell(),
            )
    except (SafetensorError, OSError) as error:
        raise UsageError(f"{path} is not a readable safetensors file: {error}") from None
    read = functools.partial(_read_block, path, start)
    tensors = {
        n: Lazy(tuple(header[n]["shape"]), functools.partial(read, header[n])) for n in names
    }
    return tensors, metadata


def _read_block(path: Path, start: int, entry: dict[str, Any], index: Slices) -> np.ndarray:
    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)

    if entry["dtype"] not in _DTYPES:
        raise UsageError(f"{path} has tensors of type {entry['dtype']}, which cannot be read.")
    dtype, shape = np.dtype(_DTYPES[entry["dtype"]]), tuple(entry["shape"])
    if 0 in shape:
        return np.empty(shape, dtype)[index]
    return np.asarray(np.memmap(path, dtype, "r", start + entry["data_offsets"][0], shape)[index])


def write_safetensors(path: Path, tensors: Tensors) -> None:
    """Writes tensors to a safetensors file, with only one of them in memory at a time.

    The safetensors library's own writer needs them all in memory at once.
    """
    header: dict[str, Any] = {}
    names = sorted(tensors)
    # Types are known only once a tensor is read, so the header gets room and is written last.
    longest = {"dtype": "BOOL", "data_offsets": [2**63] * 2}
    room = len(json.dumps({name: longest | {"shape": tensors[name].shape} for name in names}))
    room = 8 * math.ceil(room / 8)
    with path.open("wb") as file:
        file.seek(8 + room)
        for name in names:
            array, start = tensors[name].read(), file.tell() - 8 - room
            file.write(array.reshape(-1).view(np.uint8).data)
            offsets = [start, start + array.nbytes]
            header[name] = {"dtype": _code(array), "data_offsets": offsets, "shape": array.shape}
        file.seek(0)
        file.write(struct.pack("<Q", room) + json.dumps(header).encode().ljust(room))
    files.sync(path)


def _code(array: np.ndarray) -> str:
    special = {"bool": "BOOL", "bfloat16": "BF16"}
    return special.get(array.dtype.name, f"{array.dtype.kind.upper()}{8 * array.itemsize}")
