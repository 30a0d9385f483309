"""Writes checkpoints with torch.distributed.checkpoint, in the background, without pickles."""

import functools
import itertools
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from twinstep.contracts.trainer import Saving
from twinstep_lightning.internals import local, sharded_like

_MOST_FILES, _SMALLEST_FILE = 32, 8 * 2**20


class CheckpointWriter:
    @functools.cached_property
    def _group(self) -> Any:
        # The writer needs its own process group, or its collectives deadlock with the step's.
        return dist.new_group(backend="gloo") if dist.is_initialized() else None

    def save(self, folder: Path, state: dict[str, torch.Tensor]) -> Saving:
        future: Any = dcp.async_save(
            state,
            storage_writer=_StorageWriter(str(folder), _file_numbers(state), save_distributed=True),
            process_group=self._group,
            no_dist=self._group is None,
        )
        shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
        shard = 1 + (dist.get_rank() if self._group else 0)
        return Saving(future.result, {"shapes": shapes}, shapes, own_files=f"shard-{shard:05}-")


class _StorageWriter(dcp.HuggingFaceStorageWriter):
    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Makes one copy of each shard on the host. The inherited method makes two."""
        self.per_thread_copy_ahead = 0  # Copying ahead would make the writing thread use GPU 0.
        options: Any = {"copy": True, "memory_format": torch.contiguous_format}
        return {n: sharded_like(t, local(t).to("cpu", **options)) for n, t in state_dict.items()}


def _file_numbers(state: dict[str, torch.Tensor]) -> dict[str, int]:
    """Spreads a rank's tensors over files, because the writer holds three copies of each file."""
    sizes = [local(tensor).nbytes for tensor in state.values()]
    room = max(_SMALLEST_FILE, sum(sizes) // _MOST_FILES)
    starts = itertools.accumulate(sizes, initial=0)
    return {name: 1 + start // room for name, start in zip(state, starts, strict=False)}
