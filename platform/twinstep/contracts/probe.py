"""What a backend supplies to `parity`: its own trainer, on one device, with its insides shown."""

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
    """One call of a module. Arrays have their framework's own layout."""

    layer: str
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]


class Probe(Trainer, Protocol):
    """Elementwise dropout is off, since each framework draws its own."""

    def load(self, optimization: OptimizationPlan, state: Tensors) -> None:
        """May be called again, to go on from another state."""

    def tensors(self) -> Arrays:
        """A copy of the state, named and laid out as in a checkpoint."""

    def gradients(self) -> Arrays:
        """Those that the last step gave its optimizers, normalised and clipped."""

    def epsilons(self) -> dict[str, float]:
        """Of the layers that have one."""

    def calls(self, batch: Batch, plan: StepPlan) -> list[Call]:
        """The forward passes of a step's updates, with no update, in the order that calls end."""


def epsilon_of(layer: object) -> float | None:
    found = (getattr(layer, name, None) for name in ("eps", "epsilon"))
    return next((each for each in found if isinstance(each, float)), None)


def leaves(value: Any) -> Iterator[Any]:
    """The arrays in nested containers, in an order that both frameworks share."""
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, tuple | list):
        for each in value:
            yield from leaves(each)
    elif hasattr(value, "shape") and hasattr(value, "dtype"):
        yield value
