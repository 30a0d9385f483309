"""Defines what a backend supplies to `parity`: its trainer on one device, open to inspection."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from twinstep.contracts.data import Batch
from twinstep.contracts.optimization import OptimizationPlan
from twinstep.contracts.step import StepPlan
from twinstep.contracts.tensors import Tensors
from twinstep.contracts.trainer import Trainer

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Call:
    """Records one call of a module. Arrays have their framework's own layout."""

    layer: str
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]


class Probe(Trainer, Protocol):
    """Extends a trainer to expose its state, its gradients and its layers' calls.

    Elementwise dropout is off, since each framework draws its own.
    """

    def load(self, optimization: OptimizationPlan, state: Tensors) -> None:
        """Places the state on the device. It may be called again, to go on from another state."""

    def tensors(self) -> Arrays:
        """Returns a copy of the state, named and laid out as in a checkpoint."""

    def gradients(self) -> Arrays:
        """Returns the gradients that the last step gave its optimizers, normalised and clipped."""

    def epsilons(self) -> dict[str, float]:
        """Returns the epsilon of each layer that has one."""

    def dropout_rates(self) -> dict[str, float]:
        """Returns the rate of each dropout layer."""

    def calls(self, batch: Batch, plan: StepPlan, method: str | None = None) -> list[Call]:
        """Runs a step's forward passes with no update, and returns the calls as they end.

        With `method`, it runs that method in evaluation mode instead.
        """


def epsilon_of(layer: object) -> float | None:
    found = (getattr(layer, name, None) for name in ("eps", "epsilon"))
    return next((each for each in found if isinstance(each, float)), None)


def leaves(value: Any) -> Iterator[Any]:
    """Yields the arrays in nested containers, in an order that both frameworks share."""
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, tuple | list):
        for each in value:
            yield from leaves(each)
    elif hasattr(value, "shape") and hasattr(value, "dtype"):
        yield value
