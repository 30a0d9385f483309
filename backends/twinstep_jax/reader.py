"""Reads an Orbax checkpoint as canonical tensors, through TensorStore and so without JAX."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts

from twinstep.contracts.tensors import Lazy, Slices, Tensors

_HEADER = "/zarr.json"


def read(folder: Path, layout: dict[str, Any]) -> Tensors:
    base = {"driver": "file", "path": f"{folder.absolute()}/"}
    store = ts.KvStore.open({"driver": "ocdbt", "base": base}).result()
    keys = [key.decode() for key in store.list().result()]
    names = [key.removesuffix(_HEADER) for key in keys if key.endswith(_HEADER)]
    opening = [
        ts.open({"driver": "zarr3"}, kvstore=store / f"{name}/", read=True) for name in names
    ]
    tensors = {}
    for name, array in zip(names, (each.result() for each in opening), strict=True):
        dtype = layout.get("dtypes", {}).get(name)
        tensor = Lazy(tuple(array.shape), functools.partial(_read_block, array, dtype))
        tensors[name] = (
            tensor.transposed(layout["axes"][name]) if name in layout["axes"] else tensor
        )
    return tensors


def _read_block(array: Any, dtype: str | None, index: Slices) -> np.ndarray:
    return np.asarray(array[index].read().result(), dtype)
