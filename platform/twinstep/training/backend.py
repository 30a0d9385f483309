"""What a backend supplies. Everything else is written once, in the core."""

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

from twinstep.config.schema import BackendConfig, Config
from twinstep.data.dataset import Batch, Facts
from twinstep.errors import UsageError
from twinstep.launch.world import World
from twinstep.model.definition import Definition
from twinstep.model.outputs import Totals
from twinstep.model.tensors import Tensors
from twinstep.schedule.timeline import Plan
from twinstep.training.recipe import Inventory, Recipe

Pending = Callable[[], Totals]
"""Waits for the device, and returns sums and counts over all ranks."""

_PACKAGES = {"jax": "twinstep_jax", "lightning": "twinstep_lightning"}


@dataclass(frozen=True)
class Saving:
    wait: Callable[[], object]
    """Returns, on rank 0, once every rank's files are written. Called from another thread."""
    layout: dict[str, Any]
    """What the backend's reader needs beside the files, as JSON."""


class Trainer(Protocol):
    """A model with its training state. All ranks call its methods together.

    State is named `model/NAME`, `ema/NAME`, `optimizer/SLOT/NAME` and `scaler/UPDATE`.
    """

    inventory: Inventory

    def load(self, recipe: Recipe, state: Tensors) -> None:
        """Places the state on the devices. What `state` lacks starts fresh."""

    def step(self, batch: Batch, plan: Plan) -> Pending: ...

    def evaluate(self, batch: Batch, plan: Plan) -> Pending: ...

    def predict(self, method: str, batch: Batch, plan: Plan) -> Batch:
        """What a method of the twin returns for the global batch, as NumPy arrays."""

    def using_ema(self) -> AbstractContextManager[None]:
        """Within it, `evaluate` and `predict` use the averaged weights."""

    def save(self, folder: Path) -> Saving:
        """Copies the state aside and writes it in the background."""

    def state_bytes(self) -> int:
        """The size of one device's share of the state."""

    def compilations(self) -> int:
        """How often the training step, or a part of it, has been compiled."""


class Backend(Protocol):
    """This process's devices and its connection to the other ranks."""

    accelerator: str
    """`cpu`, `gpu` or `tpu`."""
    device_name: str

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value, in order of rank. All ranks wait for each other."""

    def peak_memory(self) -> int | None:
        """The most bytes that tensors have taken on one of this process's accelerators."""

    def tracing(self, folder: Path) -> AbstractContextManager[object]:
        """Within it, the framework's profiler records a trace for this folder."""

    def trainer(self, config: Config, definition: Definition, facts: Facts) -> Trainer:
        """Builds the twin, without allocating its parameters if the definition draws them."""


def backend_module(backend: str, name: str) -> ModuleType:
    """Both backends' packages have modules of the same names."""
    return importlib.import_module(f"{_PACKAGES[backend]}.{name}")


def connect(settings: BackendConfig, world: World) -> Backend:
    backend: Backend = backend_module(settings.name, "backend").connect(settings, world)
    return backend


def read_state(backend: str, folder: Path, layout: dict[str, Any]) -> Tensors:
    """A checkpoint's canonical tensors. This imports no framework."""
    if backend not in _PACKAGES:
        raise UsageError(f"{folder} was written by the backend {backend!r}, which is not known.")
    state: Tensors = backend_module(backend, "reader").read(folder, layout)
    return state
