"""Watches every operation of a step under `debug=nan`, to name the first that is not finite."""

import contextlib
import functools
import inspect
import math
import weakref
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from twinstep.contracts.data import Batch
from twinstep.contracts.step import StepPlan
from twinstep.contracts.trainer import Pending, Trainer
from twinstep.training import not_finite
from twinstep.training.not_finite import INFINITY, NAN, Cause, Line, Operation
from twinstep_lightning import internals
from twinstep_lightning.twin import Twin

_LOSS, _GRADIENT = 0, 1
_ONLY_THE_NORM = (
    "Every operation of the model was finite, but the gradient is so large that its norm overflows."
)
_UNWRITTEN = ("aten.empty", "aten.new_empty", "aten.resize", "c10d.", "_c10d_functional.")
"""Begins the names of operators whose results hold leftovers, or have yet to arrive."""

Stack = tuple[list[Line], nn.Module | None]
"""Holds the lines that led to an operation, innermost first, and the module that it is in."""


class NanFinder:
    """Wraps a trainer, and fails the first step whose loss or gradient is not finite."""

    def __init__(self, trainer: Trainer, gather: Callable[[Any], list[Any]]) -> None:
        self._trainer, self._gather = trainer, gather

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)

    def step(self, batch: Batch, plan: StepPlan) -> Pending:
        with (
            (watcher := _Watcher(batch.keys())),
            register_module_forward_pre_hook(watcher.before_module),
            register_module_forward_hook(watcher.after_module),
        ):
            pending = self._trainer.step(batch, plan)
        if not not_finite.has_diverged(totals := pending(), plan):
            return lambda: totals
        by_rank = self._gather(list(watcher.reached.items()))
        found = [
            (end, Cause(*cause), rank) for rank, each in enumerate(by_rank) for end, cause in each
        ]
        if not found:
            raise not_finite.failure(plan, False, _ONLY_THE_NORM)
        end, cause, rank = min(found)
        where = f"\nThis was on rank {rank}." * (len(by_rank) > 1)
        raise not_finite.failure(plan, end == _LOSS, cause.story + where)


class _Watcher(internals.OperatorWatcher):
    def __init__(self, columns: Collection[str]) -> None:
        super().__init__()
        self._columns = columns
        self.reached: dict[int, Cause] = {}
        """Holds the first cause that got to a loss, and the first that got to a gradient."""
        # Causes belong to storages, so that they pass to views and from changes in place.
        self._causes = weakref.WeakKeyDictionary[torch.UntypedStorage, Cause]()
        self._stack_of_node: dict[int, Stack] = {}
        self._model = nn.Module()
        self._count = 0

    def before_module(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        if isinstance(module, Twin):
            self._model, (_, batch, *_) = module.model, arguments
            for name, column in batch.items():
                if name in self._columns and (kind := _kind(column)):
                    cause = not_finite.held_by(f"The batch's column {name!r}", kind)
                    self._causes[column.untyped_storage()] = cause

    def after_module(self, module: nn.Module, arguments: Any, result: Any) -> None:
        if isinstance(module, Twin):
            totals, _ = result
            self._note(_LOSS, totals["loss"][0])

    def saw(self, operator: Any, args: Any, kwargs: Any, result: Any, tensors: Any) -> None:
        self._count += 1
        if (node := internals.running_node()) is None:
            self._stack_of_node.setdefault(internals.newest_node_number(), _stack())
        if str(operator).startswith(_UNWRITTEN):
            return
        for tensor in map(internals.local, tensors):
            if kind := _kind(tensor):
                inputs, given = self._inputs([*args, *kwargs.values()], tensor)
                given |= operator is torch.ops.aten.lift_fresh  # as in `torch.tensor(-inf)`
                described = functools.partial(self._describe, operator, node)
                cause = not_finite.cause_of(kind, inputs, given, self._count, described)
                self._causes[tensor.untyped_storage()] = cause
                if node and node.name().endswith("AccumulateGrad"):
                    self._note(_GRADIENT, tensor)

    def _note(self, end: int, value: Tensor) -> None:
        if _kind(value) and (cause := self._cause(value)):
            self.reached.setdefault(end, cause)

    def _inputs(self, arguments: list[Any], result: Tensor) -> tuple[list[Cause], bool]:
        """Returns the causes of an operator's arguments, and whether one has no known cause."""
        causes = []
        given = any(isinstance(each, float) and not math.isfinite(each) for each in arguments)
        for tensor in map(internals.local, internals.tensors_in(arguments)):
            if not _kind(tensor):
                continue
            if tensor is result:  # It was changed in place, so only a record says what it held.
                cause = self._causes.get(tensor.untyped_storage())
            else:
                cause = self._cause(tensor)
                given |= cause is None
            causes += [cause] if cause else []
        return causes, given

    def _cause(self, tensor: Tensor) -> Cause | None:
        if cause := self._causes.get(storage := tensor.untyped_storage()):
            return cause
        held = {"parameter": self._model.named_parameters(), "buffer": self._model.named_buffers()}
        for sort, tensors in held.items():
            for name, each in tensors:
                if internals.local(each).untyped_storage() is storage:
                    return not_finite.held_by(f"The {sort} {name}", _kind(tensor))
        return None

    def _describe(self, operator: Any, node: Any) -> Operation:
        name, (lines, module) = operator.__name__, _stack()
        if node and not any(not_finite.is_models(file) for file, _ in lines):
            name += f", in the backward pass ({node.name()}),"
            lines, module = self._stack_of_node.get(internals.number_of(node), (lines, module))
        layer = next((n for n, each in self._model.named_modules() if each is module), "")
        return Operation(name, not_finite.place_of(lines, layer))


def _kind(value: Any) -> str:
    """Says what a tensor holds that is not finite, if anything."""
    if type(value) not in (Tensor, nn.Parameter) or value.layout != torch.strided or value.is_meta:
        return ""
    # FSDP frees the memory of gathered parameters, and keeps the tensors.
    if not (value.is_floating_point() or value.is_complex()) or not value.untyped_storage().size():
        return ""
    with internals.plain_tensors(), torch.no_grad(), contextlib.suppress(NotImplementedError):
        if not value.isfinite().all():
            return NAN if value.isnan().any() else INFINITY
    return ""


def _stack() -> Stack:
    frames = list(_frames_in_step())
    owners = (each.f_locals.get("self") for each in frames if each.f_code.co_name == "forward")
    module = next((each for each in owners if isinstance(each, nn.Module)), None)
    return [(each.f_code.co_filename, each.f_lineno) for each in frames], module


def _frames_in_step() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame and frame.f_code is not NanFinder.step.__code__:
        yield frame
        frame = frame.f_back
