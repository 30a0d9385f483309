"""The trainer, showing its gradients, its state and its layers' outputs."""

import contextlib
import functools
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from twinstep.config.schema import Config
from twinstep.data.dataset import Batch, Facts
from twinstep.model.definition import Definition
from twinstep.model.tensors import Tensors
from twinstep.parity.probe import Arrays, Call, epsilon_of, leaves
from twinstep.schedule.timeline import Plan
from twinstep.training.backend import Pending
from twinstep.training.recipe import Recipe
from twinstep_lightning.backend import LightningBackend
from twinstep_lightning.trainer import LightningTrainer

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout)


class Probe(LightningTrainer):
    def __init__(
        self, config: Config, definition: Definition, facts: Facts, backend: LightningBackend
    ) -> None:
        super().__init__(config, definition, facts, backend.fabric)
        self._gradients: Arrays = {}

    def load(self, recipe: Recipe, state: Tensors) -> None:
        super().load(recipe, state)
        for optimizer in self._state.optimizers.values():
            optimizer.step = functools.partial(self._noting, optimizer.step)  # type: ignore[method-assign]

    def _noting(self, step: Any, knobs: Any, verdict: Any, gradients: Any) -> None:
        self._gradients |= {name: _array(each * verdict.factor) for name, each in gradients.items()}
        step(knobs, verdict, gradients)

    def step(self, batch: Batch, plan: Plan) -> Pending:
        self._gradients = {}
        with _WithoutDropout():
            return super().step(batch, plan)

    def gradients(self) -> Arrays:
        return self._gradients

    def tensors(self) -> Arrays:
        return {name: _array(each) for name, each in self._state.named().items()}

    def epsilons(self) -> dict[str, float]:
        layers = self._twin.model.named_modules()
        return {name: value for name, layer in layers if (value := epsilon_of(layer)) is not None}

    def calls(self, batch: Batch, plan: Plan) -> list[Call]:
        calls: list[Call] = []

        def note(name: str, layer: Any, inputs: Any, outputs: Any) -> None:
            calls.append(Call(name, *([*map(_array, leaves(each))] for each in (inputs, outputs))))

        stage = self._recipe.stages[plan.phase.name]
        self._twin.set_mode(stage.frozen)
        tensors, knobs = self._inputs(batch, plan)
        with contextlib.ExitStack() as hooks, _WithoutDropout():
            for name, layer in list(self._twin.model.named_modules())[1:]:
                hooks.enter_context(layer.register_forward_hook(functools.partial(note, name)))
            for update in stage.active:
                trained = set(self._recipe.trained(update, stage))
                for name, parameter in self._state.parameters.items():
                    parameter.requires_grad_(name in trained)  # a twin may take gradients itself
                method = self._recipe.updates[update].method
                _, carried = self._twin(method, tensors, knobs, stage.active)
                tensors |= {name: value.detach() for name, value in carried.items()}
        return calls


def _array(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    return np.array(tensor.float().numpy() if tensor.dtype == torch.bfloat16 else tensor.numpy())


class _WithoutDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in _DROPOUTS:
            return args[0]
        if func is F.scaled_dot_product_attention:
            kwargs.pop("dropout_p", None)
            args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
        return func(*args, **kwargs)
