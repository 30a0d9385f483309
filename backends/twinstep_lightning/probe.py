"""Extends the trainer to expose its gradients, its state and its layers' outputs to `parity`."""

import contextlib
import functools
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from twinstep.contracts.backend import TrainerSpec
from twinstep.contracts.data import Batch
from twinstep.contracts.optimization import OptimizationPlan
from twinstep.contracts.probe import Arrays, Call, epsilon_of, leaves
from twinstep.contracts.step import StepPlan
from twinstep.contracts.tensors import Tensors
from twinstep.contracts.trainer import Pending
from twinstep_lightning.backend import LightningBackend
from twinstep_lightning.trainer import LightningTrainer

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout)
_DROPOUT_LAYERS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


class Probe(LightningTrainer):
    def __init__(self, spec: TrainerSpec, backend: LightningBackend) -> None:
        super().__init__(spec, backend.placement)
        self._gradients: Arrays = {}

    def load(self, optimization: OptimizationPlan, state: Tensors) -> None:
        super().load(optimization, state)
        for optimizer in self._state.optimizers.values():
            optimizer.step = functools.partial(self._noting, optimizer.step)  # type: ignore[method-assign]

    def _noting(self, step: Any, knobs: Any, scaling: Any, gradients: Any) -> None:
        self._gradients |= {name: _array(each * scaling.factor) for name, each in gradients.items()}
        step(knobs, scaling, gradients)

    def step(self, batch: Batch, plan: StepPlan) -> Pending:
        self._gradients = {}
        with WithoutDropout():
            return super().step(batch, plan)

    def gradients(self) -> Arrays:
        return self._gradients

    def tensors(self) -> Arrays:
        return {name: _array(each) for name, each in self._state.named().items()}

    def epsilons(self) -> dict[str, float]:
        return epsilons(self._twin.model)

    def dropout_rates(self) -> dict[str, float]:
        return dropout_rates(self._twin.model)

    def calls(self, batch: Batch, plan: StepPlan, method: str | None = None) -> list[Call]:
        calls: list[Call] = []

        def note(name: str, layer: Any, inputs: Any, outputs: Any) -> None:
            calls.append(Call(name, *([*map(_array, leaves(each))] for each in (inputs, outputs))))

        stage = self._optimization.stages[plan.phase.name]
        self._twin.set_mode(stage.frozen)
        tensors, knobs = self._inputs(batch, plan)
        with contextlib.ExitStack() as hooks:
            for name, layer in list(self._twin.model.named_modules())[1:]:
                hooks.enter_context(layer.register_forward_hook(functools.partial(note, name)))
            if method:
                with torch.no_grad():
                    self._apply(method, tensors, knobs, stage.active, False)
                return calls
            hooks.enter_context(WithoutDropout())
            for update in stage.active:
                trained = set(self._optimization.trained(update, stage))
                for name, parameter in self._state.parameters.items():
                    parameter.requires_grad_(name in trained)  # A twin may take gradients itself.
                own = self._optimization.updates[update].method
                _, carried = self._twin(own, tensors, knobs, stage.active)
                tensors |= {name: value.detach() for name, value in carried.items()}
        return calls


def epsilons(module: nn.Module) -> dict[str, float]:
    layers = module.named_modules()
    return {name: value for name, layer in layers if (value := epsilon_of(layer)) is not None}


def dropout_rates(module: nn.Module) -> dict[str, float]:
    layers = module.named_modules()
    return {name: layer.p for name, layer in layers if isinstance(layer, _DROPOUT_LAYERS)}


def _array(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    return np.array(tensor.float().numpy() if tensor.dtype == torch.bfloat16 else tensor.numpy())


class WithoutDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in _DROPOUTS:
            return args[0]
        if func is F.scaled_dot_product_attention:
            kwargs.pop("dropout_p", None)
            args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
        return func(*args, **kwargs)
