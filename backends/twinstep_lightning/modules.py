"""Builds ordinary torch modules from canonical weights, and twins from ordinary modules."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.data import Batch, Facts
from twinstep.contracts.model import Definition
from twinstep.contracts.outputs import Knobs, Outputs
from twinstep.contracts.seeding import seeded
from twinstep.contracts.tensors import Shape, Tensors
from twinstep_lightning.adapter import Adapter
from twinstep_lightning.sharding import allocate, fill
from twinstep_lightning.twin import Twin

__all__ = ["filled", "tensor_shapes", "with_methods"]

Method = Callable[[nn.Module, Batch, Knobs], Outputs]


def with_methods(network: nn.Module, methods: Mapping[str, Method]) -> Any:
    """Returns a twin, for `Definition.torch`, that is a network with methods from outside it.

    Each is called as `method(network, batch, knobs)`, and `__call__` computes the loss. Tensors
    keep the network's own names, and `load_torch` returns the network itself.
    """
    return _WithMethods(network, methods)


class _WithMethods(Adapter):
    def __init__(self, network: nn.Module, methods: Mapping[str, Method]) -> None:
        super().__init__(network)
        self._methods = methods

    @property
    def methods(self) -> frozenset[str]:
        return frozenset(self._methods)

    def call(self, method: str, batch: Batch, knobs: Knobs) -> Any:
        return self._methods[method](self.module, batch, knobs)


def tensor_shapes(build: Callable[[], nn.Module]) -> dict[str, Shape]:
    """Returns the name and shape of each parameter and statistic of the module that `build` makes.

    Statistics are the persistent buffers. No parameter is allocated.
    """
    return Twin(build, BackendConfig(), empty=True).module_spec.shapes


def filled(
    build: Callable[[], nn.Module], weights: Tensors, spare: bool = False, seed: int = 0
) -> nn.Module:
    """Builds a module, loads `weights` into it, and returns it on the CPU in evaluation mode.

    `weights` maps the names of parameters and persistent buffers to `Lazy` tensors. A missing
    tensor or a wrong shape raises `UsageError`. So does a tensor that the module lacks, unless
    `spare` is set. `seed` decides the random tensors that are not among the weights.
    """
    return _filled(_built(build, seed, empty=True), weights, spare)


def _built(build: Callable[[], nn.Module], seed: int, empty: bool) -> Twin:
    with seeded(seed):
        return Twin(build, BackendConfig(), empty)


def _filled(twin: Twin, weights: Tensors, spare: bool) -> nn.Module:
    known = {name: each for name, each in weights.items() if name in twin.module_spec.shapes}
    twin.module_spec.check_fit(known if spare else weights, "The weights")
    allocate(twin, torch.device("cpu"))
    tensors = twin.model.state_dict()
    for name, each in known.items():
        fill(tensors[name], each)
    return twin.adapter.released().eval()


def restored(definition: Definition, facts: Facts, weights: Tensors, seed: int) -> nn.Module:
    """Returns a definition's torch twin for prediction, with `weights` and its fixed weights."""
    lean = definition.for_prediction()
    # It is built as in training, or its unsaved tensors would get other random numbers.
    twin = _built(functools.partial(lean.torch, facts), seed, lean.draws_initial_values)
    return _filled(twin, weights | lean.fixed_weights(), lean is not definition)


def unsaved_arrays(definition: Definition, facts: Facts, seed: int) -> dict[str, np.ndarray]:
    """Returns the twin's tensors that no checkpoint holds, as they are built from `seed`."""
    model = _built(functools.partial(definition.torch, facts), seed, empty=True).model
    found = dict(model.named_buffers()) | {
        f"{path}.{name}".lstrip("."): value
        for path, layer in model.named_modules()
        for name, value in vars(layer).items()
        if isinstance(value, torch.Tensor) and not value.is_meta
    }
    saved = model.state_dict()
    return {n: t.detach().real.float().numpy() for n, t in found.items() if n not in saved}
