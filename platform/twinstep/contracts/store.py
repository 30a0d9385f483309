"""Defines what the loop needs from the place where a run's checkpoints are kept."""

from pathlib import Path
from typing import Any, Protocol

from twinstep.contracts.tensors import Shape


class CheckpointStore(Protocol):
    def staging(self, step: int) -> Path:
        """Returns the folder in which all ranks write a checkpoint's tensors."""

    def publish(self, step: int, contents: dict[str, Any], shapes: dict[str, Shape]) -> None:
        """Adds a manifest with `contents`, and makes the checkpoint visible all at once.

        Raises `RunError` instead, unless the files hold exactly the tensors in `shapes`.
        """

    def clear_staging(self) -> None:
        """Removes whatever was written and never published."""

    def deletable(self) -> list[int]:
        """Lists the steps of the published checkpoints that no other run shares."""

    def delete(self, step: int) -> None: ...

    def describe(self, step: int | None = None) -> str:
        """Says where the checkpoints are, or where one is, for a message."""
