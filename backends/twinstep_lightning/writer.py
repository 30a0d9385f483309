"""Writes checkpoints with torch.distributed.checkpoint, in the background, without pickles."""

import functools
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from twinstep.training.backend import Saving


class Writer:
    @functools.cached_property
    def _group(self) -> Any:
        # On the training's own group, the writer's collectives would deadlock with the step's.
        return dist.new_group(backend="gloo") if dist.is_initialized() else None

    def save(self, folder: Path, state: dict[str, torch.Tensor]) -> Saving:
        future: Any = dcp.async_save(
            state,
            storage_writer=dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True),
            process_group=self._group,
            no_dist=self._group is None,
        )
        return Saving(future.result, {"shapes": {name: list(t.shape) for name, t in state.items()}})
