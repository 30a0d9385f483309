"""Defines what a backend supplies to `plan`: a twin that has shapes but no values."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.optimization import Group, ModuleSpec, OptimizationPlan, Stage
from twinstep.contracts.tensors import Shape

Columns = Mapping[str, tuple[Shape, np.dtype]]
"""Gives the shape and type of each column of one micro-batch, over all devices."""


class Cost(NamedTuple):
    flops: int
    """Counts one micro-batch's products and convolutions, forward and backward, on all devices."""
    working_bytes: int
    """Gives the most that a device holds at once of activations, gradients and rounded weights."""


class Compiled(NamedTuple):
    """Holds what a compiled step needs of one device, in bytes."""

    arguments: int
    """Counts the state and the batch."""
    temporaries: int
    sent: dict[str, int]
    """Counts what each kind of collective sends."""


class CostModel(Protocol):
    module_spec: ModuleSpec

    def itemsize(self, name: str) -> int:
        """Returns the bytes of one element of a parameter or a statistic."""

    def share(self, shape: Shape) -> int:
        """Returns how many elements the fullest device holds of a parameter of this shape."""

    def optimized(self) -> Collection[str] | None:
        """Names the parameters that the model's own optimizer trains. It must have one."""

    def optimizer_state(self, group: Group, shape: Shape) -> list[tuple[Shape, int]]:
        """Returns the shapes and item sizes of a framework optimizer's state for one parameter."""

    def gathered_bytes(self) -> int:
        """Returns the bytes of whole weights and gradients that a device holds beside its shards.

        It holds them only for a moment.
        """

    def trace_cost(
        self,
        optimization: OptimizationPlan,
        stage: Stage,
        columns: Columns,
        knobs: Mapping[str, float],
    ) -> Cost:
        """Traces each active update's forward and backward pass."""


class DeviceShare:
    """Turns the size of a tensor in a pass over all devices' examples into one device's share."""

    def __init__(self, settings: BackendConfig, module_spec: ModuleSpec) -> None:
        self._devices, self._shards = settings.total_devices, settings.mesh[1]
        # JAX drops a rounded weight with the gathered one. torch's autocast keeps its own copy.
        self._drops_copies = settings.name == "jax" and self._shards > 1
        self._weights = {_outline(shape) for shape in module_spec.parameters.values()}

    def __call__(self, shape: Shape, itemsize: int) -> int:
        size = math.prod(shape) * itemsize
        if _outline(shape) not in self._weights:
            return size // self._devices
        # A gradient is sharded like its weight. A rounded copy stays whole for the backward pass.
        return size // self._shards if itemsize >= 4 or self._drops_copies else size


def _outline(shape: Shape) -> Shape:
    return tuple(sorted(size for size in shape if size != 1))
