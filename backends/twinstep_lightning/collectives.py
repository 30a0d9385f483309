"""Gives models operations across devices, under the same names as in `twinstep_jax`.

A torch twin sees only its own rank's rows, so every rank must make the same calls. On a single
rank, each function returns its argument.
"""

from typing import Any

import torch
import torch.distributed as dist

from twinstep_lightning import internals

__all__ = ["all_gather", "all_sum", "own_rows"]


def all_gather(rows: torch.Tensor) -> torch.Tensor:
    """Returns the rows of all devices, in the order of the global batch.

    Gradients flow back to the device that each row came from.
    """
    return _AllGather.apply(rows) if _has_peers(rows) else rows


def all_sum(partial: torch.Tensor) -> torch.Tensor:
    """Returns the sum over the global batch, given a sum over the rows that the twin sees.

    Gradients flow back to every device.
    """
    return _AllSum.apply(partial) if _has_peers(partial) else partial


def own_rows(gathered: torch.Tensor) -> torch.Tensor:
    """Selects the rows that the twin sees from a tensor that covers the global batch.

    This is the inverse of `all_gather`.
    """
    if not _has_peers(gathered):
        return gathered
    return gathered.chunk(dist.get_world_size())[dist.get_rank()]


def _has_peers(tensor: torch.Tensor) -> bool:
    """Says whether other ranks take part. A rank that counts FLOPs on fake tensors is alone."""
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
