"""A torch twin without values: its parameters are on the meta device, and its passes are fake."""

import functools
import math
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import flop_counter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from twinstep.config.schema import BackendConfig, RuleConfig
from twinstep.data.dataset import Facts
from twinstep.model.definition import Definition
from twinstep.model.tensors import Shape
from twinstep.planning.sketch import Columns, Cost, Scale
from twinstep.training.recipe import Recipe, Stage, Treatment, Update
from twinstep.training.verdict import Verdict
from twinstep_lightning.optimizers import make_optimizer
from twinstep_lightning.trainer import as_tensor
from twinstep_lightning.twin import Twin, blocks

aten = torch.ops.aten


class Sketch:
    def __init__(self, settings: BackendConfig, definition: Definition, facts: Facts) -> None:
        self._settings, self._shards = settings, settings.mesh[1]
        self._twin = Twin(functools.partial(definition.torch, facts), settings, empty=True)
        self.inventory = self._twin.inventory
        self._itemsizes = {n: t.element_size() for n, t in self._twin.model.state_dict().items()}
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        self._make_fake()

    def itemsize(self, name: str) -> int:
        return self._itemsizes[name]

    def share(self, shape: Shape) -> int:
        return math.ceil(shape[0] / self._shards) * math.prod(shape[1:])

    def optimizer_state(self, rule: RuleConfig, shape: Shape) -> list[tuple[Shape, int]]:
        """torch's optimizers make their state in their first step."""
        weight = nn.Parameter(torch.empty(shape, device="meta"))
        weight.grad = torch.empty_like(weight)
        update = Update("main", "", rule, {"weight": Treatment(1.0, True)})
        optimizer, knobs = make_optimizer(update, {"weight": weight}), {"lr": 1, "weight_decay": 0}
        optimizer.step(knobs, Verdict(True, 1.0, None, {}), {"weight": weight.grad})
        return [(tuple(each.shape), each.element_size()) for each in optimizer.state().values()]

    def gathered_bytes(self) -> int:
        """What lies outside the blocks stays whole, and so do the blocks without shards.

        Otherwise one block is in use while the next is fetched. The largest unit's gradient is
        whole until it is reduced, through a buffer of the same size.
        """
        sizes = [_bytes(block) for block in blocks(self._twin)] or [0]
        root = max(0, _bytes(self._twin) - sum(sizes))
        weights = root + (2 * max(sizes) if self._shards > 1 else sum(sizes))
        return weights + 2 * max(root, *sizes)

    def rehearse(
        self, recipe: Recipe, stage: Stage, columns: Columns, knobs: Mapping[str, float]
    ) -> Cost:
        dtypes = {name: as_tensor(np.zeros(0, dtype)).dtype for name, (_, dtype) in columns.items()}
        parameters = dict(self._twin.model.named_parameters())
        meter = _Meter(Scale(self._settings, self.inventory))
        meter.ignore([*parameters.values(), *self._twin.buffers()])
        self._twin.set_mode(stage.frozen)
        with self._fake, meter:
            batch = {n: torch.zeros(shape, dtype=dtypes[n]) for n, (shape, _) in columns.items()}
            values = {name: torch.zeros(()) for name in knobs}
            for update in stage.active:
                trained = set(recipe.trained(update, stage))
                for name, parameter in parameters.items():
                    parameter.requires_grad_(name in trained)
                    if name in trained and self._settings.microbatches > 1:
                        parameter.grad = torch.zeros_like(parameter)  # of earlier micro-batches
                method = recipe.updates[update].method
                totals, carried = self._twin(method, batch, values, stage.active)
                if totals["loss"][0].requires_grad:
                    totals["loss"][0].backward()
                batch |= {name: value.detach() for name, value in carried.items()}
                del totals, carried
                self._twin.zero_grad()
        return Cost(meter.flops, meter.peak)

    def _make_fake(self) -> None:
        """Unlike meta tensors, fake ones choose kernels and obey autocast as real ones do."""
        fakes: dict[int, Any] = {}
        tables: list[Any] = [t for m in self._twin.modules() for t in (m._parameters, m._buffers)]
        found = [
            (table, *item) for table in tables for item in table.items() if item[1] is not None
        ]
        with self._fake:
            for table, name, real in found:
                if id(real) not in fakes:
                    fake = torch.empty(real.shape, dtype=real.dtype)
                    learns = isinstance(real, nn.Parameter)
                    fakes[id(real)] = nn.Parameter(fake, real.requires_grad) if learns else fake
                table[name] = fakes[id(real)]


def _bytes(module: nn.Module) -> int:
    return sum(each.numel() * each.element_size() for each in module.parameters())


class _Meter(TorchDispatchMode):
    """Counts FLOPs, and follows each storage from the operation that makes it to its release."""

    def __init__(self, scale: Scale) -> None:
        super().__init__()
        self._scale = scale
        self._known: set[int] = set()
        self.flops = self.peak = self._held = 0

    def ignore(self, tensors: list[torch.Tensor]) -> None:
        self._known |= {each.untyped_storage()._cdata for each in tensors}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.flops += _flops(func.overloadpacket, args, kwargs or {}, result)
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self._follow(tensor)
        return result

    def _follow(self, tensor: torch.Tensor) -> None:
        if (storage := tensor.untyped_storage())._cdata in self._known:
            return
        size = min(self._scale(tuple(tensor.shape), tensor.element_size()), storage.nbytes())
        self._known.add(storage._cdata)
        self._held += size
        self.peak = max(self.peak, self._held)
        weakref.finalize(storage, self._release, storage._cdata, size)

    def _release(self, identity: int, size: int) -> None:
        self._known.discard(identity)
        self._held -= size


def _flops(operation: Any, args: Any, kwargs: Any, result: Any) -> int:
    """By torch's formulas, which lack attention on a CPU and overlook a convolution's groups."""
    if operation is aten.convolution_backward:
        (gradient, x, weight), transposed, wanted = args[:3], args[7], args[10]
        forward = flop_counter.conv_flop_count(x.shape, weight.shape, gradient.shape, transposed)
        return int(forward * sum(wanted[:2]))
    if operation is aten._scaled_dot_product_flash_attention_for_cpu:
        return _attention_flops(*args[:3])
    if operation is aten._scaled_dot_product_flash_attention_for_cpu_backward:
        return 2 * _attention_flops(*args[1:4])
    formula = flop_counter.flop_registry.get(operation)
    return int(formula(*args, **kwargs, out_val=result)) if formula else 0


def _attention_flops(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> int:
    return 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (key.shape[-1] + value.shape[-1])
