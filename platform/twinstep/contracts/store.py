"""Defines what the loop needs from the place where a run's checkpoints are kept."""

from pathlib import Path
from typing import Any, Protocol

from twinstep.contracts.tensors import Shape


class CheckpointStore(Protocol):
    def staging(self, step: int) -> Path:
        """Returns the folder in which all ranks write a checkpoint's tensors."""

    def hand_in(self, step: int, own: str) -> None:
        """Hashes and stores this rank's files, whose paths begin with `own`, and tells rank 0."""

    def publish(
        self, step: int, contents: dict[str, Any], shapes: dict[str, Shape], own: str
    ) -> None:
        """Adds a manifest with `contents`, and makes the checkpoint visible all at once.

        Rank 0 calls it in the place of `hand_in`, and it waits for the other ranks' files. It
        raises `RunError` instead, unless the files hold exactly the tensors in `shapes`.
        """

    def discard_staged(self, step: int) -> None:
        """Removes what is left in the staging folder of a published checkpoint."""

    def clear_staging(self) -> None:
        """Removes whatever was written and never published."""

    def deletable(self) -> list[int]:
        """Lists the steps of the published checkpoints that no other run shares."""

    def delete(self, step: int) -> None: ...

    def describe(self, step: int | None = None) -> str:
        """Says where the checkpoints are, or where one is, for a message."""
