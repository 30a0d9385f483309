"""Ordinary torch modules with canonical weights, outside any trainer."""

import functools
from collections.abc import Callable

import torch
from torch import nn

from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.data import Facts
from twinstep.contracts.model import Definition
from twinstep.contracts.tensors import Shape, Tensors, require_fit
from twinstep_lightning.sharding import allocate, fill
from twinstep_lightning.twin import Twin


def tensor_shapes(build: Callable[[], nn.Module]) -> dict[str, Shape]:
    """Returns the shape of each parameter and statistic, and allocates no parameter."""
    return Twin(build, BackendConfig(), empty=True).module_spec.shapes


def filled(build: Callable[[], nn.Module], weights: Tensors, spare: bool = False) -> nn.Module:
    """In evaluation mode, on the CPU. With `spare`, tensors that it lacks are passed over."""
    twin = Twin(build, BackendConfig(), empty=True)
    shapes = twin.module_spec.shapes
    weights = {name: each for name, each in weights.items() if name in shapes or not spare}
    require_fit(weights, shapes, "The weights")
    allocate(twin, torch.device("cpu"))
    tensors = twin.model.state_dict()
    for name, each in weights.items():
        fill(tensors[name], each)
    return twin.model.eval()


def restored(definition: Definition, facts: Facts, weights: Tensors) -> nn.Module:
    lean = definition.for_prediction()
    build = functools.partial(lean.torch, facts)
    return filled(build, weights | lean.fixed_weights(), spare=lean is not definition)
