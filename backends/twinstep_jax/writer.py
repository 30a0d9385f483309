"""Writes checkpoints with Orbax, in the background."""

import contextlib
import functools
import glob
import os
from collections.abc import Iterator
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
        with contextlib.ExitStack() as stack:
            self._checkpointer.save(stack.enter_context(_without_wildcards(folder)), arrays)
            until_written = stack.pop_all()

        def wait() -> None:
            with until_written:
                self._checkpointer.wait_until_finished()

        axes = layout["axes"]
        shapes = {
            name: tuple(each.shape[axis] for axis in axes.get(name, range(each.ndim)))
            for name, each in arrays.items()
        }
        return Saving(wait, layout, shapes, own_files=f"ocdbt.process_{jax.process_index()}/")


@contextlib.contextmanager
def _without_wildcards(folder: Path) -> Iterator[Path]:
    """Yields another path to a folder that has `[`, `*` or `?` in its own.

    Orbax finds each process's files by a pattern that starts with the path, and does not escape it.
    """
    if glob.escape(str(folder)) == str(folder):
        yield folder
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder.parent, os.O_RDONLY)
    try:
        yield Path(f"/proc/self/fd/{descriptor}", folder.name)
    finally:
        os.close(descriptor)
