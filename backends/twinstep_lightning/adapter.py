"""Defines how a twin's module is called, so that any kind of module can be a twin."""

from typing import Any

from torch import nn

from twinstep.contracts.data import Batch
from twinstep.contracts.outputs import Knobs
from twinstep.contracts.trees import rebuilt


class Adapter:
    """Calls a module whose methods take `(batch, knobs)`.

    A definition's `torch` may return a subclass in the place of a module. The tensors keep the
    names that they have in `module`.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    @property
    def methods(self) -> frozenset[str]:
        kind = type(self.module)
        return frozenset(name for name in dir(kind) if callable(getattr(kind, name)))

    def call(self, method: str, batch: Batch, knobs: Knobs) -> Any:
        """Returns a method's outputs, given the batch's columns. `__call__` computes the loss."""
        return getattr(self.module, method)(rebuilt(batch), knobs)
