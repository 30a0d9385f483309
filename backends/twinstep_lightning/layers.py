"""Provides layers that behave exactly like their namesakes in `twinstep_jax`."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from twinstep_lightning import internals
from twinstep_lightning.collectives import all_sum

__all__ = ["BatchNorm"]


class BatchNorm(nn.Module):
    """Normalises each channel over the global batch, with the channels on axis 1.

    `momentum` is the share of the running statistics that each training pass keeps, as in Flax and
    unlike in torch. The running variance is the biased one. The output is float32.
    """

    running_mean: torch.Tensor
    running_var: torch.Tensor
    fused = False
    """Selects torch's kernels, whose gradients see only this device's examples.

    The trainer sets it when the run has a single rank.
    """

    def __init__(self, channels: int, eps: float = 1e-5, momentum: float = 0.99) -> None:
        super().__init__()
        self.weight, self.bias = (
            nn.Parameter(torch.ones(channels)),
            nn.Parameter(torch.zeros(channels)),
        )
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))
        self.eps, self.momentum = eps, momentum

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Normalises `x`. Training uses the batch's statistics, and updates the running ones."""
        x = x.float()
        mean, variance = self.running_mean, self.running_var
        if self.training:
            mean, variance, _ = _global_moments(x.detach() if self.fused else x)
            self.running_mean.lerp_(mean.detach(), 1 - self.momentum)
            self.running_var.lerp_(variance.detach(), 1 - self.momentum)
        if self.training and self.fused:
            maps = x[:, :, None] if x.ndim == 3 else x  # Kernels detect channels-last only in 4-D.
            y = _Fused.apply(maps, self.weight, self.bias, mean, variance, self.eps)
            return y.squeeze(2) if x.ndim == 3 else y
        return _normalised(self, x, mean, variance)


class _Fused(torch.autograd.Function):
    """Runs torch's kernels with our own mean and variance.

    torch's sums lose two digits when the channels are last.
    """

    @staticmethod
    def forward(context: Any, x: torch.Tensor, *rest: Any) -> torch.Tensor:
        weight, bias, mean, variance, context.eps = rest
        context.save_for_backward(x, weight, mean, torch.rsqrt(variance + context.eps))
        return torch.native_batch_norm(x, weight, bias, mean, variance, False, 0.0, context.eps)[0]

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        x, weight, mean, scale = context.saved_tensors
        wanted = context.needs_input_grad[:3]
        slopes = torch.ops.aten.native_batch_norm_backward(
            gradient, x, weight, None, None, mean, scale, True, context.eps, wanted
        )
        return *slopes, None, None, None


def _per_channel(values: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return values.view(-1, *[1] * (x.ndim - 2))


def _global_moments(x: torch.Tensor, even: bool = True) -> tuple[torch.Tensor, torch.Tensor, Any]:
    """Returns each channel's mean, variance and count. Unless `even`, ranks may differ in size."""
    axes = [0, *range(2, x.ndim)]
    count: Any = x.numel() // x.shape[1]
    if even:
        total, count = (
            all_sum(x.sum(axes)),
            count * (dist.get_world_size() if dist.is_initialized() else 1),
        )
    else:
        sums = all_sum(nn.functional.pad(x.sum(axes), (0, 1), value=count))
        total, count = sums[:-1], sums[-1].detach()
    mean = total / count
    return mean, all_sum((x - _per_channel(mean, x)).square().sum(axes)) / count, count


def _normalised(
    layer: Any, x: torch.Tensor, mean: torch.Tensor, variance: torch.Tensor
) -> torch.Tensor:
    scale = torch.rsqrt(variance + layer.eps) * (1 if layer.weight is None else layer.weight)
    y = (x - _per_channel(mean, x)) * _per_channel(scale, x)
    return y if layer.bias is None else y + _per_channel(layer.bias, x)


def synchronise_batch_norms(module: nn.Module) -> None:
    """Makes torch's own batch norms use the global batch. `SyncBatchNorm` would refuse a CPU."""
    for layer in module.modules():
        if internals.is_batch_norm(layer):
            layer.forward = functools.partial(_synchronised, layer)


def _synchronised(layer: Any, x: torch.Tensor) -> torch.Tensor:
    if not layer.training and layer.track_running_stats:
        return type(layer).forward(layer, x)
    mean, variance, count = _global_moments(x.float(), even=False)
    if layer.training and layer.track_running_stats:
        layer.num_batches_tracked += 1
        rate = 1 / layer.num_batches_tracked if layer.momentum is None else layer.momentum
        layer.running_mean.lerp_(mean.detach(), rate)
        layer.running_var.lerp_(variance.detach() * count / (count - 1), rate)
    return _normalised(layer, x.float(), mean, variance).to(x.dtype)
