"""Stands in for a `Trainer`'s strategy, through which a module reaches the other ranks."""

from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.core.optimizer import LightningOptimizer

from twinstep.errors import Unsupported, UsageError
from twinstep_lightning import collectives


class Strategy:
    root_device = torch.device("cpu")
    _group: Any = None

    def __init__(self, rank: int, ranks: int) -> None:
        self.global_rank, self.world_size, self.is_global_zero = rank, ranks, rank == 0
        self.optimizers: list[Any] = []

    @property
    def _lightning_optimizers(self) -> list[Any]:
        """Answers `LightningModule.optimizers`."""
        if not self.optimizers:
            raise UsageError(
                "self.optimizers() needs the module's own optimizer, and a training run."
            )
        return list(map(LightningOptimizer, self.optimizers))

    def connect(self, device: torch.device) -> None:
        self.root_device = device
        self._group = dist.new_group(backend="gloo") if dist.is_initialized() else None

    def gather(self, value: Any) -> list[Any]:
        """Returns every rank's object, in order of rank."""
        if not self._group:
            return [value]
        dist.all_gather_object(found := [None] * dist.get_world_size(), value, self._group)
        return found

    def barrier(self, name: str | None = None) -> None:
        self.gather(None)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return self.gather(obj)[src]

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if reduce_op not in ("mean", "avg", "sum"):
            raise Unsupported(f"strategy.reduce with reduce_op={reduce_op}")
        if not self._group or not isinstance(tensor, torch.Tensor):
            return tensor
        total = collectives.all_sum(tensor)
        return total if reduce_op == "sum" else total / dist.get_world_size()

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> Any:
        """Stacks the ranks' tensors. Those of unequal length are joined, below an axis of one.

        Lightning evens the ranks out by repeating examples, which would count twice.
        """
        if not self._group:
            return tensor
        rows = torch.atleast_1d(tensor if sync_grads else tensor.detach())
        lengths = self.gather(len(rows))
        padded = torch.cat([rows, rows.new_zeros(max(lengths) - len(rows), *rows.shape[1:])])
        stack = collectives.all_gather(padded[None])
        if len(set(lengths)) == 1:
            return stack.view(len(lengths), *tensor.shape)
        return torch.cat([each[:n] for each, n in zip(stack, lengths, strict=True)])[None]

    def __getattr__(self, name: str) -> Any:
        raise Unsupported(f"self.trainer.strategy.{name}")
