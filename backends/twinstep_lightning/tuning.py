"""What makes a step quicker on the device at hand, and leaves its maths alone."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from twinstep_lightning.layers import BatchNorm


def speed_up(twin: nn.Module, alone: bool) -> None:
    """New strides could break a `view`, so a module must ask, with `channels_last = True`."""
    for module in twin.modules():
        if isinstance(module, BatchNorm):
            module.fused = alone
        for layer in module.modules() if getattr(module, "channels_last", False) else ():
            if type(layer) is nn.Conv1d and layer.padding_mode == "zeros":
                layer.forward = functools.partial(_along_a_row, layer)  # type: ignore[method-assign]


def _along_a_row(layer: Any, x: torch.Tensor) -> torch.Tensor:
    """Only two-dimensional convolutions have kernels for channels that are last."""
    row = x[:, :, None].contiguous(memory_format=torch.channels_last)
    padding = layer.padding if isinstance(layer.padding, str) else (0, *layer.padding)
    shape: Any = (1, *layer.stride), padding, (1, *layer.dilation), layer.groups
    return F.conv2d(row, layer.weight[:, :, None], layer.bias, *shape).squeeze(2)
