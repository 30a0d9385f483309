"""Ordinary torch modules with canonical weights, outside any trainer."""

import functools
from collections.abc import Callable

import torch
from torch import nn

from twinstep.config.schema import BackendConfig
from twinstep.data.dataset import Facts
from twinstep.model.definition import Definition
from twinstep.model.tensors import Tensors, require_fit
from twinstep_lightning.sharding import allocate, fill
from twinstep_lightning.twin import Twin


def filled(build: Callable[[], nn.Module], weights: Tensors, spare: bool = False) -> nn.Module:
    """In evaluation mode, on the CPU. With `spare`, tensors that it lacks are passed over."""
    twin = Twin(build, BackendConfig(), empty=True)
    shapes = twin.inventory.parameters | twin.inventory.statistics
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
