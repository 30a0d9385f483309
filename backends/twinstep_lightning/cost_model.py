"""Estimates the cost of a torch twin by running it on fake tensors, which have no values."""

import functools
import math
import weakref
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils import flop_counter

from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.cost_model import Columns, Cost, DeviceShare
from twinstep.contracts.data import Facts
from twinstep.contracts.model import Definition
from twinstep.contracts.optimization import Group, OptimizationPlan, ParamOptions, Stage
from twinstep.contracts.optimizer_config import OWN
from twinstep.contracts.tensors import Shape
from twinstep.training.grad_scaling import GradScaling
from twinstep_lightning import internals
from twinstep_lightning.optimizers import make_optimizer
from twinstep_lightning.replicas import BUCKET_BYTES
from twinstep_lightning.trainer import as_tensor
from twinstep_lightning.twin import Twin, blocks

aten = torch.ops.aten


class CostModel:
    def __init__(self, settings: BackendConfig, definition: Definition, facts: Facts) -> None:
        self._settings, self._shards = settings, settings.mesh[1]
        self._twin = Twin(functools.partial(definition.torch, facts), settings, empty=True)
        self.module_spec = self._twin.module_spec
        self._itemsizes = {n: t.element_size() for n, t in self._twin.model.state_dict().items()}
        self._fake = internals.fake_mode()
        self._make_fake()

    def itemsize(self, name: str) -> int:
        return self._itemsizes[name]

    def share(self, shape: Shape) -> int:
        return math.ceil(shape[0] / self._shards) * math.prod(shape[1:])

    def optimized(self) -> Collection[str]:
        return self._twin.adapter.optimized()

    def optimizer_state(self, group: Group, shape: Shape) -> list[tuple[Shape, int]]:
        """Returns the shape and item size of each tensor that the optimizer keeps for a parameter.

        It takes one step on the meta device, since torch's optimizers create their state then.
        """
        if group.rule.name == OWN:
            return self._twin.adapter.optimizer_state(shape)
        weight = nn.Parameter(torch.empty(shape, device="meta"))
        weight.grad = torch.empty_like(weight)
        alone = replace(group, parameters={"weight": ParamOptions(1.0, True)})
        optimizer = make_optimizer(alone, {"weight": weight})
        knobs = {group.knob("lr"): 1, group.knob("weight_decay"): 0}
        optimizer.step(knobs, GradScaling(True, 1.0, None, {}), {"weight": weight.grad})
        return [(tuple(each.shape), each.element_size()) for each in optimizer.state().values()]

    def gathered_bytes(self) -> int:
        """Returns the bytes of unsharded weights and gradients that a device holds at once.

        Parameters outside the blocks stay gathered, and one block is in use while the next is
        fetched. Without resharding, all blocks stay. The gradient of the largest FSDP unit is
        unsharded until it is reduced, through a buffer of the same size. With one shard, only a
        bucket of gradients is ever held twice.
        """
        if self._shards == 1:
            largest = max((each.nbytes for each in self._twin.parameters()), default=0)
            return min(_bytes(self._twin), BUCKET_BYTES + largest)
        sizes = [_bytes(block) for block in blocks(self._twin)] or [0]
        root = max(0, _bytes(self._twin) - sum(sizes))
        weights = root + (2 * max(sizes) if self._settings.reshard else sum(sizes))
        return weights + 2 * max(root, *sizes)

    def trace_cost(
        self,
        optimization: OptimizationPlan,
        stage: Stage,
        columns: Columns,
        knobs: Mapping[str, float],
    ) -> Cost:
        dtypes = {name: as_tensor(np.zeros(0, dtype)).dtype for name, (_, dtype) in columns.items()}
        parameters = dict(self._twin.model.named_parameters())
        meter = _Meter(DeviceShare(self._settings, self.module_spec))
        meter.ignore([*parameters.values(), *self._twin.buffers()])
        self._twin.set_mode(stage.frozen)
        with self._fake, meter:
            batch = {n: torch.zeros(shape, dtype=dtypes[n]) for n, (shape, _) in columns.items()}
            values = {name: torch.zeros(()) for name in knobs}
            for update in stage.active:
                trained = set(optimization.trained(update, stage))
                for name, parameter in parameters.items():
                    parameter.requires_grad_(name in trained)
                    if name in trained and self._settings.microbatches > 1:
                        # This stands for the accumulated gradient of earlier micro-batches.
                        parameter.grad = torch.zeros_like(parameter)
                method = optimization.updates[update].method
                totals, carried = self._twin(method, batch, values, stage.active)
                if totals["loss"][0].requires_grad:
                    totals["loss"][0].backward()
                batch |= {name: value.detach() for name, value in carried.items()}
                del totals, carried
                self._twin.zero_grad()
        return Cost(meter.flops, meter.peak)

    def _make_fake(self) -> None:
        """Replaces the twin's meta tensors with fake ones.

        Unlike meta tensors, fake ones choose kernels and obey autocast as real ones do.
        """

        @functools.cache  # Tied weights stay tied.
        def fake(real: torch.Tensor) -> torch.Tensor:
            empty = torch.empty(real.shape, dtype=real.dtype)
            return (
                nn.Parameter(empty, real.requires_grad) if isinstance(real, nn.Parameter) else empty
            )

        with self._fake:
            internals.replace_tensors(self._twin, fake)


def _bytes(module: nn.Module) -> int:
    return sum(each.numel() * each.element_size() for each in module.parameters())


class _Meter(internals.OperatorWatcher):
    """Counts FLOPs, and tracks the peak memory by following each storage until it is freed."""

    def __init__(self, scale: DeviceShare) -> None:
        super().__init__()
        self._scale = scale
        self._known: set[int] = set()
        self.flops = self.peak = self._held = 0

    def ignore(self, tensors: list[torch.Tensor]) -> None:
        self._known |= {internals.storage_id(each.untyped_storage()) for each in tensors}

    def saw(
        self, operator: Any, args: Any, kwargs: Any, result: Any, tensors: list[torch.Tensor]
    ) -> None:
        self.flops += _flops(operator, args, kwargs, result)
        for tensor in tensors:
            self._follow(tensor)

    def _follow(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        if (identity := internals.storage_id(storage)) in self._known:
            return
        size = min(self._scale(tuple(tensor.shape), tensor.element_size()), storage.nbytes())
        self._known.add(identity)
        self._held += size
        self.peak = max(self.peak, self._held)
        weakref.finalize(storage, self._release, identity, size)

    def _release(self, identity: int, size: int) -> None:
        self._known.discard(identity)
        self._held -= size


def _flops(operation: Any, args: Any, kwargs: Any, result: Any) -> int:
    """Counts an operator's FLOPs with torch's formulas, and fills two gaps in them.

    They lack attention on a CPU, and overlook the groups in a convolution's backward pass.
    """
    if operation is aten.convolution_backward:
        (gradient, x, weight), transposed, wanted = args[:3], args[7], args[10]
        forward = flop_counter.conv_flop_count(x.shape, weight.shape, gradient.shape, transposed)
        return int(forward * sum(wanted[:2]))
    if operation is internals.CPU_ATTENTION:
        return _attention_flops(*args[:3])
    if operation is internals.CPU_ATTENTION_BACKWARD:
        return 2 * _attention_flops(*args[1:4])
    formula = flop_counter.flop_registry.get(operation)
    return int(formula(*args, **kwargs, out_val=result)) if formula else 0


def _attention_flops(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> int:
    return 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (key.shape[-1] + value.shape[-1])
