"""Defines how a twin's module is called, so that any kind of module can be a twin."""

from typing import Any

from flax import nnx

from twinstep.contracts.data import Batch
from twinstep.contracts.outputs import Knobs
from twinstep.contracts.trees import rebuilt


class Adapter:
    """Calls a module whose methods take `(batch, knobs)`.

    A definition's `flax` may return a module and an instance of a subclass, as a pair. The module
    is rebuilt from arrays for each call, so an adapter does not hold it.
    """

    def methods(self, module: nnx.Module) -> frozenset[str]:
        kind = type(module)
        return frozenset(name for name in dir(kind) if callable(getattr(kind, name)))

    def call(self, module: Any, method: str, batch: Batch, knobs: Knobs, training: bool) -> Any:
        """Returns a method's outputs, given the batch's columns. `__call__` computes the loss."""
        return getattr(module, method)(rebuilt(batch), knobs)
