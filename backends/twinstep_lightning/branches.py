"""Checks that all ranks call the same batch norms, since each call averages over all of them."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from twinstep.errors import RunError
from twinstep.training.totals import SAME_BRANCHES
from twinstep_lightning import internals
from twinstep_lightning.layers import BatchNorm

_CHECKED_PASSES = 32
_END = -1


class NormOrder:
    """Follows the batch norms that a rank calls in training.

    A rank that calls fewer than the others leaves them waiting. So in the first passes, the ranks
    compare each call before they make it. Later ones only add to `digest`, which costs nothing.
    """

    def __init__(self, model: nn.Module) -> None:
        layers = {
            name: layer
            for name, layer in model.named_modules()
            if isinstance(layer, BatchNorm) or internals.is_batch_norm(layer)
        }
        self.digest, self._passes, self._names = 0, 0, list(layers)
        self._group = dist.new_group(backend="gloo") if layers else None
        for number, layer in enumerate(layers.values()):
            entering = torch.compiler.disable(functools.partial(self._entering, number))
            layer.register_forward_pre_hook(entering)

    def end_pass(self) -> None:
        if self._group:
            self._compare(_END)
        self._passes += 1

    def _entering(self, number: int, layer: nn.Module, inputs: Any) -> None:
        if layer.training:
            self.digest = (31 * self.digest + number + 1) % 1021
            self._compare(number)

    def _compare(self, number: int) -> None:
        if self._passes >= _CHECKED_PASSES:
            return
        numbers = [torch.tensor([0]) for _ in range(dist.get_world_size())]
        dist.all_gather(numbers, torch.tensor([number]), self._group)
        if len(called := {int(each) for each in numbers}) > 1:
            name = self._names[min(called - {_END})]
            raise RunError(f"Only some ranks called the batch norm {name}. {SAME_BRANCHES}")
