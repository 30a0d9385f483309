"""Defines what a backend supplies, and finds its package. Everything else is in the core.

A backend's package has these modules, which are imported only when they are needed:

- `backend`, with `connect(settings, world)`, which returns a `Backend`
- `reader`, with `read(folder, layout)`, which opens its checkpoints without importing a framework
- `modules`, with `restored(definition, facts, weights, seed)`, which builds an ordinary module,
  and `unsaved_arrays(definition, facts, seed)`
- `cost_model` and `probe`, each with a class that meets the contract of the same name
"""

import importlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.cost_model import CostModel
from twinstep.contracts.data import Facts
from twinstep.contracts.model import Definition
from twinstep.contracts.ranks import World
from twinstep.contracts.tensors import Tensors
from twinstep.contracts.trainer import Trainer
from twinstep.errors import UsageError

PACKAGES = {"jax": "twinstep_jax", "lightning": "twinstep_lightning"}


@dataclass(frozen=True)
class TrainerSpec:
    """Holds all that a backend is told about a run, apart from its `OptimizationPlan`."""

    definition: Definition
    facts: Facts
    backend: BackendConfig
    seed: int
    build_seed: int
    """Decides what the twin draws as it is built. For trained weights it is their run's seed."""
    batch_size: int
    """Holds the number of examples in a step, over all devices and micro-batches."""
    check_gradients: bool
    """Says whether a step also reports each parameter's squared gradient."""
    finds_nans: bool = False
    """Says whether the first operation whose result is not finite should end the run."""


class Backend(Protocol):
    """Represents this process's devices and its connection to the other ranks."""

    accelerator: str
    """Holds `cpu`, `gpu` or `tpu`."""
    device_name: str
    notices: Sequence[str]
    """Holds what the user should be told about how the ranks were set up."""

    def gather(self, value: Any) -> list[Any]:
        """Returns every rank's JSON value, in order of rank. All ranks wait for each other."""

    def count_devices(self, numbers: int) -> int:
        """Counts all ranks' devices by summing `numbers` ones from each, as gradients are."""

    def peak_memory(self) -> int | None:
        """Returns the most bytes that tensors have taken on one of this process's accelerators."""

    def tracing(self, folder: Path) -> AbstractContextManager[object]:
        """Makes the framework's profiler record a trace into a folder, while it is entered."""

    def trainer(self, spec: TrainerSpec) -> Trainer:
        """Builds the twin, without allocating its parameters if the definition draws them."""


def backend_module(backend: str, name: str) -> ModuleType:
    return importlib.import_module(f"{PACKAGES[backend]}.{name}")


def bridge_module(name: str) -> ModuleType:
    return importlib.import_module(f"twinstep_bridge.{name}")


def is_bridged(definition: Definition, settings: BackendConfig) -> bool:
    """Says whether the JAX backend runs the torch twin. A Flax twin is preferred."""
    return settings.name == "jax" and (settings.bridge or "jax" not in definition.backends())


def home_of_twin(definition: Definition, settings: BackendConfig) -> str:
    """Names the backend for which the twin that will run was written."""
    return "lightning" if is_bridged(definition, settings) else settings.name


def connect(settings: BackendConfig, world: World) -> Backend:
    backend: Backend = backend_module(settings.name, "backend").connect(settings, world)
    return backend


def make_cost_model(settings: BackendConfig, definition: Definition, facts: Facts) -> CostModel:
    kind = backend_module(settings.name, "cost_model").CostModel
    cost_model: CostModel = kind(settings, definition, facts)
    return cost_model


def read_state(backend: str, folder: Path, layout: dict[str, Any]) -> Tensors:
    """Opens a checkpoint as canonical tensors. This imports no framework."""
    if backend not in PACKAGES:
        raise UsageError(f"{folder} was written by the backend {backend!r}, which is not known.")
    state: Tensors = backend_module(backend, "reader").read(folder, layout)
    return state
