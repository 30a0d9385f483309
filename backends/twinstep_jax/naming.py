"""Maps the variables of a Flax NNX module to canonical names and layouts, which are torch's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from flax import nnx

from twinstep.contracts.matrices import MatrixAxes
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
    matrix: MatrixAxes | None = None
    """Describes the kernel of a product, in torch's layout."""
    wide: str | None = None
    """Names the 64-bit type of a torch tensor, which JAX holds in 32 bits."""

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
    sides = _sides(layer) if path[-1] == "kernel" else None
    return Canonical(".".join([*parts, leaf]), axes, sides and kernel_matrix(*sides, ndim, axes))


def _sides(layer: Any) -> tuple[int, int] | None:
    """Counts the axes of a layer's kernel that are inputs, and those that are outputs."""
    if isinstance(layer, nnx.LinearGeneral):
        return len(layer.in_features), len(layer.out_features)
    if isinstance(layer, nnx.Conv) or (
        isinstance(layer, nnx.ConvTranspose) and not layer.transpose_kernel
    ):
        return len(layer.kernel_shape) - 1, 1
    return (1, 1) if isinstance(layer, nnx.Linear) else None


def kernel_matrix(inputs: int, outputs: int, ndim: int, axes: Sequence[int] | None) -> MatrixAxes:
    """Describes a kernel that ends in `inputs` and then `outputs` axes, as `axes` transpose it."""
    split = ndim - outputs
    native = MatrixAxes(tuple(range(split, ndim)), tuple(range(split - inputs, split)))
    moved = native.renumbered(np.argsort(axes).tolist() if axes else None)
    return MatrixAxes(moved.outputs, tuple(sorted(moved.inputs)))


def renamed(family: str | None, leaf: str, ndim: int) -> tuple[str, tuple[int, ...] | None]:
    """Returns torch's name for a variable of a layer, and the transposition to torch's layout."""
    if (family, leaf) == ("product", "kernel"):
        return "weight", (ndim - 1, ndim - 2, *range(ndim - 2))
    if (family, leaf) == ("embedding", "embedding"):
        return "weight", None
    return _NORM_NAMES.get(leaf, leaf) if family == "norm" else leaf, None
