"""Defines what the loop needs from a model on devices."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from twinstep.contracts.data import Batch
from twinstep.contracts.hooks import Hooks
from twinstep.contracts.optimization import ModuleSpec, OptimizationPlan
from twinstep.contracts.outputs import Totals
from twinstep.contracts.step import StepPlan
from twinstep.contracts.tensors import Shape, Tensors

Pending = Callable[[], Totals]
"""Waits for the device, and returns sums and counts over all ranks."""


@dataclass(frozen=True)
class Saving:
    wait: Callable[[], object]
    """Returns once every rank's files are written. It is called from another thread."""
    layout: dict[str, Any]
    """Holds what the backend's reader needs beside the files, as JSON."""
    shapes: dict[str, Shape]
    """Gives the canonical shape of every tensor that the files should hold."""
    own_files: str
    """Begins the path, within the folder, of each file that this rank alone writes."""


class Trainer(Protocol):
    """Holds a model with its training state. All ranks call its methods together.

    State is named `model/NAME`, `ema/NAME`, `optimizer/SLOT/NAME` and `scaler/UPDATE`. What hooks
    keep on the host is `host/RANK`.
    """

    module_spec: ModuleSpec
    hooks: Hooks | None
    """Holds the hooks of a `HookedModel`."""

    def load(self, optimization: OptimizationPlan, state: Tensors) -> None:
        """Places the state on the devices. What `state` lacks starts fresh."""

    def optimized(self) -> Collection[str] | None:
        """Names the parameters that the model's own optimizer trains, if it has one."""

    def step(self, batch: Batch, plan: StepPlan) -> Pending: ...

    def evaluate(self, batch: Batch, plan: StepPlan) -> Pending: ...

    def predict(self, method: str, batch: Batch, plan: StepPlan) -> Batch:
        """Returns a twin method's outputs for the global batch, as NumPy arrays."""

    def using_ema(self) -> AbstractContextManager[None]:
        """Makes `evaluate` and `predict` use the averaged weights, while it is entered."""

    def save(self, folder: Path) -> Saving:
        """Copies the state aside and writes it in the background."""

    def state_bytes(self) -> int:
        """Returns the size of one device's share of the state."""

    def compilations(self) -> int:
        """Returns how often the training step, or a part of it, has been compiled."""
