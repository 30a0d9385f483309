"""What models need across devices, under the same names as in `twinstep_jax`."""

from typing import Any

import torch
import torch.distributed as dist

from twinstep_lightning import internals


def all_gather(rows: torch.Tensor) -> torch.Tensor:
    """Every device's rows, in the order of the global batch. Gradients flow back to each."""
    return _AllGather.apply(rows) if _has_peers(rows) else rows


def all_sum(partial: torch.Tensor) -> torch.Tensor:
    """The sum over the global batch, given a sum over the rows that the twin sees."""
    return _AllSum.apply(partial) if _has_peers(partial) else partial


def own_rows(gathered: torch.Tensor) -> torch.Tensor:
    """Of an array with a row for each example of the global batch, those that the twin sees."""
    if not _has_peers(gathered):
        return gathered
    return gathered.chunk(dist.get_world_size())[dist.get_rank()]


def _has_peers(tensor: torch.Tensor) -> bool:
    """A rank that only counts FLOPs, on fake tensors, does so alone."""
    return dist.is_initialized() and not internals.is_fake(tensor)


class _AllSum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, partial: torch.Tensor) -> torch.Tensor:
        total = partial.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        return all_sum(gradient)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: torch.Tensor) -> torch.Tensor:
        gathered = rows.new_empty(dist.get_world_size() * len(rows), *rows.shape[1:])
        dist.all_gather(list(gathered.chunk(dist.get_world_size())), rows.contiguous())
        return gathered

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        return own_rows(all_sum(gradient))
