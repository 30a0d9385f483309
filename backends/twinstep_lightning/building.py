"""Runs a module's own constructor on every rank, without any rank holding all its parameters.

Each rank makes the same calls and draws the same values as an unsharded build. It keeps only its
own piece of the large parameters that it has not used lately, and the ranks put one together again
when the constructor comes back to it.
"""

import contextlib
import ctypes
import gc
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode

from twinstep.errors import UsageError
from twinstep_lightning import internals

_SMALLEST_BYTES, _WHOLE_BYTES = 2**20, 2**25
_DONE = -1
_SHAPE_ONLY = ("__get__", "dim", "is_floating_point", "numel", "requires_grad_", "size", "stride")
_HANDS_OUT_MEMORY = ("__array__", "__dlpack__", "data_ptr", "numpy", "storage", "untyped_storage")


@dataclass(eq=False)
class _Values:
    number: int
    size: int
    storage: weakref.ref[UntypedStorage]
    piece: Tensor | None = None
    """Holds this rank's bytes while the storage is empty."""
    pinned: bool = False


class ShardedBuild(TorchFunctionMode):
    """Follows a constructor. Afterwards, `restore` must come before any use of a parameter."""

    def __init__(self) -> None:
        self._group = dist.new_group(backend="gloo")
        self._known: weakref.WeakKeyDictionary[UntypedStorage, _Values]
        self._known, self._count = weakref.WeakKeyDictionary(), 0
        # Freed storages stay in here, so that ranks agree whenever their garbage is collected.
        self._recent: OrderedDict[_Values, None] = OrderedDict()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with _BeforeKernels(self._make_all_whole), self:
            yield

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, tensors = getattr(func, "__name__", ""), internals.tensors_in((args, kwargs))
        used = [each for t in tensors if (each := self._values(t, isinstance(t, nn.Parameter)))]
        # `.T` and its like are views, which torch checks against the size of their storage.
        asked = getattr(getattr(func, "__self__", None), "__name__", "")
        if name not in _SHAPE_ONLY or asked in ("T", "H", "mT", "mH"):
            for values in used:
                self._make_whole(values)
                values.pinned |= name in _HANDS_OUT_MEMORY
        result = func(*args, **(kwargs or {}))
        if used and name == "clone":  # This is how `deepcopy` makes a parameter.
            self._values(result, follow=True)
        self._split_the_oldest()
        return result

    def finish(self, module: nn.Module) -> None:
        """Restores every tensor that is still alive and is not one of the module's parameters."""
        gc.collect()
        parameters = {self._values(each, follow=False) for each in module.parameters()}
        for values in [each for each in self._known.values() if each not in parameters]:
            self._make_whole(values)
        self._agree_on(_DONE)

    def restore(self, tensors: Iterable[Tensor]) -> None:
        _return_freed_memory()
        self._make_all_whole(tensors)

    def _make_all_whole(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if (values := self._values(tensor, follow=False)) and values.piece is not None:
                self._make_whole(values)

    def _values(self, tensor: Tensor, follow: bool) -> _Values | None:
        if type(tensor) not in (Tensor, nn.Parameter) or not tensor.is_cpu:
            return None
        try:
            storage = tensor.untyped_storage()
        except NotImplementedError:  # Sparse tensors have none, and nor have those inside `vmap`.
            return None
        if follow and storage not in self._known and storage.nbytes() >= _SMALLEST_BYTES:
            self._count += 1
            self._known[storage] = _Values(self._count, storage.nbytes(), weakref.ref(storage))
            self._recent[self._known[storage]] = None
        return self._known.get(storage)

    def _split_the_oldest(self) -> None:
        while len(self._recent) > 1 and sum(each.size for each in self._recent) > _WHOLE_BYTES:
            values, _ = self._recent.popitem(last=False)
            storage = values.storage()
            if storage is not None and storage.resizable() and not values.pinned:
                length = -(-values.size // dist.get_world_size())
                with internals.plain_tensors():
                    own = _as_bytes(storage)[length * dist.get_rank() :][:length]
                    values.piece = nn.functional.pad(own, (0, length - len(own)))
                storage.resize_(0)
                _return_freed_memory()

    def _make_whole(self, values: _Values) -> None:
        self._recent[values] = None
        self._recent.move_to_end(values)
        if (piece := values.piece) is None or (storage := values.storage()) is None:
            return
        values.piece = None
        with internals.plain_tensors():
            self._agree_on(values.number)
            storage.resize_(len(piece) * dist.get_world_size())
            dist.all_gather(list(_as_bytes(storage).split(len(piece))), piece, self._group)

    def _agree_on(self, number: int) -> None:
        extremes = torch.tensor([number, -number], device="cpu")
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self._group)
        if extremes.sum():
            raise UsageError(
                "The ranks used different parameters while they built the model. Under fsdp and "
                "hsdp, its constructor must do the same on every rank."
            )


class _BeforeKernels(internals.TorchDispatchMode):
    """Sees the uses that never pass through Python: those of a backward pass or of TorchScript."""

    def __init__(self, prepare: Callable[[list[Tensor]], None]) -> None:
        super().__init__()
        self._prepare = prepare

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with internals.plain_tensors():
            self._prepare(internals.tensors_in((args, kwargs)))
            return func(*args, **(kwargs or {}))


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def _return_freed_memory() -> None:
    """Has glibc give up the gaps between the pieces, which it would otherwise keep."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
