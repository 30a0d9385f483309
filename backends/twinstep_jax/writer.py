"""Writes checkpoints with Orbax, in the background."""

import functools
from pathlib import Path
from typing import Any

import jax

from twinstep.contracts.trainer import Saving


class CheckpointWriter:
    @functools.cached_property
    def _checkpointer(self) -> Any:
        import orbax.checkpoint as ocp

        # Weights barely compress, and trying would take cores from the training.
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=True, use_compression=False)
        return ocp.AsyncCheckpointer(handler)

    def save(self, folder: Path, arrays: dict[str, jax.Array], layout: dict[str, Any]) -> Saving:
        self._checkpointer.save(folder, arrays)
        return Saving(self._checkpointer.wait_until_finished, layout)
