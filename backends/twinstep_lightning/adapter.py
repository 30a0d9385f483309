"""Defines how a twin's module is called, so that any kind of module can be a twin."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from twinstep.contracts.data import Batch
from twinstep.contracts.hooks import Hooks
from twinstep.contracts.optimization import Update
from twinstep.contracts.outputs import Knobs
from twinstep.contracts.tensors import Shape, Tensors
from twinstep.contracts.trees import rebuilt


class Adapter:
    """Calls a module whose methods take `(batch, knobs)`, and has nothing to do around the calls.

    A definition's `torch` may return a subclass in the place of a module. The tensors keep the
    names that they have in `module`.
    """

    hooks: Hooks | None = None

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    @property
    def methods(self) -> frozenset[str]:
        kind = type(self.module)
        return frozenset(name for name in dir(kind) if callable(getattr(kind, name)))

    def call(self, method: str, batch: Batch, knobs: Knobs) -> Any:
        """Returns a method's outputs, given the batch's columns. `__call__` computes the loss."""
        return getattr(self.module, method)(rebuilt(batch), knobs)

    def set_training(self, training: bool) -> None:
        self.module.train(training)

    def released(self) -> nn.Module:
        """Returns the module for use outside Twinstep."""
        return self.module

    def optimizer(self, update: Update, parameters: Mapping[str, nn.Parameter]) -> Any:
        """Returns the module's own `Optimizer` for an update, if it has one."""

    def optimized(self) -> Collection[str]:
        """Names the parameters that its own optimizer would train."""
        return ()

    def optimizer_state(self, shape: Shape) -> list[tuple[Shape, int]]:
        """Returns the shape and item size of all that its own optimizer keeps for a parameter."""
        return []

    def learning(self, frozen: Collection[str]) -> dict[str, nn.Parameter] | None:
        """Returns the parameters that a step trains, if the module's own optimizer decides that."""

    def start(self, twin: Any, device: torch.device, stored: Tensors, trains: bool) -> None:
        """Comes once the twin is on its devices and has the `stored` weights."""

    def host_state(self) -> dict[str, torch.Tensor]:
        """Returns what a checkpoint needs beside the weights and the optimizers' tensors."""
        return {}

    def microbatches(self, batch: Batch, count: int) -> list[Batch]:
        if count == 1:
            return [batch]
        size = len(batch["weight"]) // count
        return [{n: a[size * i : size * (i + 1)] for n, a in batch.items()} for i in range(count)]

    def before_forward(self, batch: Batch) -> None:
        """Comes before each micro-batch of training, and each batch of an evaluation."""

    def before_backward(self) -> None:
        pass

    def after_backward(self, gain: Any, last: bool) -> None:
        """Comes with gradients that are `gain` times those of the summed loss."""

    def after_batch(self) -> None:
        """Ends what `before_forward` began. A step's last micro-batch ends after the update."""
