"""Says where this rank computes, and puts a twin there."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import nn

from twinstep_lightning.sharding import allocate

if TYPE_CHECKING:
    from lightning.fabric import Fabric


@dataclass(frozen=True)
class Placement:
    device: torch.device
    rank: int = 0
    ranks: int = 1
    fabric: "Fabric | None" = None
    """Shards or replicates a twin, if there are several ranks."""

    def set_up(self, twin: nn.Module) -> None:
        if self.fabric:
            self.fabric.setup_module(twin, move_to_device=False)
        else:
            allocate(twin, self.device)
            twin.to(self.device)
