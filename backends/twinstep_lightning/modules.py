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


def filled(build: Callable[[], nn.Module], weights: Tensors) -> nn.Module:
    """The module in evaluation mode, on the CPU."""
    twin = Twin(build, BackendConfig(), empty=True)
    require_fit(weights, twin.inventory.parameters | twin.inventory.statistics, "The weights")
    allocate(twin, torch.device("cpu"))
    tensors = twin.model.state_dict()
    for name, each in weights.items():
        fill(tensors[name], each)
    return twin.model.eval()


def restored(definition: Definition, facts: Facts, weights: Tensors) -> nn.Module:
    return filled(functools.partial(definition.torch, facts), weights)
