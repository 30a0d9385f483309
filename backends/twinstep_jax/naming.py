"""Maps the variables of a Flax NNX module to canonical names and layouts, which are torch's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from flax import nnx

from twinstep.contracts.tensors import Lazy, Shape

_NORMS = (nnx.LayerNorm, nnx.GroupNorm, nnx.RMSNorm, nnx.BatchNorm, nnx.InstanceNorm)
_FAMILIES = {"product": (nnx.Linear, nnx.Conv), "embedding": (nnx.Embed,), "norm": _NORMS}
_NORM_NAMES = {"scale": "weight", "mean": "running_mean", "var": "running_var"}

Path = tuple[Any, ...]


@dataclass(frozen=True)
class Canonical:
    name: str
    axes: tuple[int, ...] | None = None
    """Holds the transposition from Flax's layout to torch's, or None if they are the same."""

    def shape(self, native: Shape) -> Shape:
        return tuple(native[axis] for axis in self.axes) if self.axes else native

    def to_native(self, tensor: Lazy) -> Lazy:
        fits = self.axes and len(self.axes) == len(tensor.shape)
        return tensor.transposed(np.argsort(self.axes or ()).tolist()) if fits else tensor


class Named(nnx.Module):
    """Holds a single variable, whose canonical name does not follow from its path."""

    canonical: Canonical


def child(parent: Any, key: Any) -> Any:
    return getattr(parent, key) if isinstance(key, str) and hasattr(parent, key) else parent[key]


def owner(module: nnx.Module, path: Sequence[Any]) -> Any:
    for key in path[:-1]:
        module = child(module, key)
    return module


def canonical(module: nnx.Module, path: Path, ndim: int) -> Canonical:
    parts, layer = [], module
    for key in path[:-1]:
        if not (isinstance(layer, nnx.Sequential) and key == "layers"):
            parts.append(str(key))
        layer = child(layer, key)
    if isinstance(layer, Named):
        return layer.canonical
    family = next((name for name, kinds in _FAMILIES.items() if isinstance(layer, kinds)), None)
    leaf, axes = renamed(family, str(path[-1]), ndim)
    return Canonical(".".join([*parts, leaf]), axes)


def renamed(family: str | None, leaf: str, ndim: int) -> tuple[str, tuple[int, ...] | None]:
    """Returns torch's name for a variable of a layer, and the transposition to torch's layout."""
    if (family, leaf) == ("product", "kernel"):
        return "weight", (ndim - 1, ndim - 2, *range(ndim - 2))
    if (family, leaf) == ("embedding", "embedding"):
        return "weight", None
    return _NORM_NAMES.get(leaf, leaf) if family == "norm" else leaf, None
