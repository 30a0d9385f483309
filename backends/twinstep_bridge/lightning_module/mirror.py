"""Keeps torch tensors on the host in step with arrays on the devices, copying only on demand."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from twinstep.contracts.tensors import Lazy
from twinstep_bridge import dtypes, internals
from twinstep_jax.layout import Layout, place

_WITHOUT_VALUES = frozenset(
    ("grad", "grad_fn", "requires_grad", "requires_grad_", "shape", "size", "numel", "ndim", "dim")
) | {"dtype", "device"}


class _Pair(NamedTuple):
    tensor: weakref.ref[Tensor]
    storage: int
    array: jax.Array
    is_ahead: bool
    """Says whether the array is newer than the tensor."""


class Mirror(TorchFunctionMode):
    """While it is entered, a tensor gets its array's values as soon as any code touches it.

    That code may change the tensor, so the array is made anew when it is next needed.
    """

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self._layout = layout
        self._pairs: dict[str, _Pair] = {}
        self._names: dict[int, set[str]] = defaultdict(set)

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name in ("__get__", "__set__") else name
        if name not in _WITHOUT_VALUES:
            for each in internals.tensors_in((args, kwargs)):
                if each.layout == torch.strided:
                    self._touch(each)
        return func(*args, **(kwargs or {}))

    def arrays(self, tensors: Mapping[str, Tensor]) -> dict[str, jax.Array]:
        """Returns the tensors' present values, on the devices."""
        found = {}
        for name, tensor in tensors.items():
            if name not in self._pairs or self._pairs[name].tensor() is not tensor:
                self._pair(name, tensor, self._placed(tensor), is_ahead=False)
            found[name] = self._pairs[name].array
        return found

    def update(self, tensors: Mapping[str, Tensor], arrays: Mapping[str, jax.Array]) -> None:
        """Makes `arrays` the values of the tensors that have their names."""
        for name, array in arrays.items():
            self._pair(name, tensors[name], array, is_ahead=True)

    def bring_back(self, names: Iterable[str]) -> None:
        """Drops arrays, and gives their values to those of their tensors that still exist."""
        for name in [each for each in names if each in self._pairs]:
            pair = self._pairs.pop(name)
            self._names[pair.storage].remove(name)
            if not self._names[pair.storage]:
                del self._names[pair.storage]
            if pair.is_ahead and (tensor := pair.tensor()) is not None:
                with internals.unwatched():
                    tensor.data.copy_(dtypes.as_tensor(pair.array, tensor.dtype))

    def _touch(self, tensor: Tensor) -> None:
        self.bring_back(self._names.get(internals.storage_id(tensor), ()))

    def _pair(self, name: str, tensor: Tensor, array: jax.Array, is_ahead: bool) -> None:
        if (before := self._pairs.get(name)) and before.tensor() is tensor:
            self._pairs[name] = _Pair(before.tensor, before.storage, array, is_ahead)
            return
        self.bring_back([name])
        with internals.unwatched():
            storage = internals.storage_id(tensor)
        self._pairs[name] = _Pair(weakref.ref(tensor), storage, array, is_ahead)
        self._names[storage].add(name)

    def _placed(self, tensor: Tensor) -> jax.Array:
        with internals.unwatched():
            self._touch(tensor)  # A hook may have moved it here from another name.
            values, layout = Lazy.of(dtypes.as_array(tensor)), self._layout
            return place(values, layout.of_parameter(values.shape), dtypes.to_jax(tensor.dtype))
