"""Makes a step faster on the current device, without changing its maths."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from twinstep_lightning.layers import BatchNorm


def speed_up(twin: nn.Module, alone: bool) -> None:
    """Fuses batch norms if this rank is `alone`, and runs `nn.Conv1d` layers channels-last.

    New strides could break a `view`, so a module opts in to the latter with `channels_last = True`.
    """
    for module in twin.modules():
        if isinstance(module, BatchNorm):
            module.fused = alone
        for layer in module.modules() if getattr(module, "channels_last", False) else ():
            if type(layer) is nn.Conv1d and layer.padding_mode == "zeros":
                layer.forward = functools.partial(_along_a_row, layer)  # type: ignore[method-assign]


def _along_a_row(layer: Any, x: torch.Tensor) -> torch.Tensor:
    """Runs a 1-D convolution as a 2-D one, since only those have channels-last kernels."""
    row = x[:, :, None].contiguous(memory_format=torch.channels_last)
    padding = layer.padding if isinstance(layer.padding, str) else (0, *layer.padding)
    shape: Any = (1, *layer.stride), padding, (1, *layer.dilation), layer.groups
    return F.conv2d(row, layer.weight[:, :, None], layer.bias, *shape).squeeze(2)
