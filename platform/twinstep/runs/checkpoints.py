"""Publishes, finds and sets aside a run's checkpoints."""

import json
import time
from pathlib import Path
from typing import Any

from twinstep.config.buckets import in_bucket
from twinstep.contracts.backend import read_state
from twinstep.contracts.ranks import World
from twinstep.contracts.tensors import Shape, require_written
from twinstep.errors import RunError
from twinstep.host import files, formats, redaction
from twinstep.runs.checkpoint_files import MANIFEST, STATE, Checkpoint, Listing, checksum, describe
from twinstep.runs.checkpoint_homes import PARTIAL, BucketHome, FolderHome
from twinstep.runs.folder import RunFolder

_POLL_SECONDS = 0.05


class FolderStore:
    """Keeps a run's checkpoints. New ones go to its home: the run folder or `checkpoint.dir`.

    Earlier homes are inherited up to some step. They are read but never changed, because a copy
    of the run may share them.
    """

    def __init__(self, run: RunFolder, world: World | None = None) -> None:
        """Takes a `world` from the ranks that train the run.

        They download into the run folder, which they share. Anyone else uses the cache.
        """
        self._run, self._world = run, world or World()
        self._scratch = run.path / PARTIAL
        self._downloads = self._scratch / "downloads" if world else None
        state = run.state()
        self._home = self._home_at(state.checkpoint_home)
        self._inherited = state.inherited_checkpoints

    def _home_at(self, location: str) -> FolderHome | BucketHome:
        if in_bucket(location):
            return BucketHome(location, self._scratch, self._downloads)
        return FolderHome(self._run.path / location)

    def all(self) -> dict[int, Checkpoint]:
        """Returns the run's own and inherited checkpoints by step, newest first."""
        found = {
            step: checkpoint
            for home, last in self._inherited.items()
            for step, checkpoint in self._home_at(home).listed().items()
            if step <= last
        }
        return dict(sorted((found | self._home.listed()).items(), reverse=True))

    def for_export(self, step: int) -> Checkpoint:
        """Returns the checkpoint that this attempt saved last or began from, ready to be read."""
        if (self.staging(step) / MANIFEST).exists():
            return Checkpoint(self.staging(step))
        checkpoint = self.all()[step]
        if checkpoint.url and (damage := checkpoint.damage()):
            raise RunError(f"The checkpoint {checkpoint.url} is damaged: {damage}.")
        return checkpoint

    def staging(self, step: int) -> Path:
        return self._home.partial / str(step)

    def discard_staged(self, step: int) -> None:
        files.remove(self.staging(step))

    def clear_staging(self) -> None:
        files.remove(self._scratch)
        self._home.clear_unpublished()

    def hand_in(self, step: int, own: str) -> None:
        # The receipt is a file, because the step's collectives cannot be used from this thread.
        listing, receipt = self._secured(step, self._staged(step, own)), self._receipt(step)
        receipt.parent.mkdir(parents=True, exist_ok=True)
        files.write_text(receipt, json.dumps(listing))

    def publish(
        self, step: int, contents: dict[str, Any], shapes: dict[str, Shape], own: str = ""
    ) -> None:
        staged = self.staging(step)
        require_written(read_state(contents["backend"], staged / STATE, contents["layout"]), shapes)
        listing = self._secured(step, self._staged(step, own))
        listing |= self._handed_in(step)
        listing |= self._secured(step, self._staged(step) - listing.keys())
        manifest = {
            "format_version": formats.FORMAT_VERSION,
            "step": step,
            **redaction.hidden(contents),  # The checksum is of what is written.
            "files": dict(sorted(listing.items())),
        }
        files.write_json(staged / MANIFEST, manifest | {"checksum": checksum(manifest)})
        self._home.publish(step)
        with self._run.editing() as state:
            state.checkpoint = step

    def _staged(self, step: int, prefix: str = "") -> set[str]:
        staged = self.staging(step)
        names = (str(path.relative_to(staged)) for path in staged.rglob("*") if path.is_file())
        return {name for name in names if name.startswith(f"{STATE}/{prefix}")}

    def _secured(self, step: int, names: set[str]) -> Listing:
        """Makes staged files durable in the home, and returns their sizes and checksums."""
        self._home.make_durable(step, names)
        return {name: describe(self.staging(step) / name) for name in names}

    def _receipt(self, step: int) -> Path:
        return self._scratch / f"receipts-{step}" / f"{self._world.rank}.json"

    def _handed_in(self, step: int) -> Listing:
        """Waits for the receipts of all other ranks. If one of those fails, the attempt ends."""
        folder = self._receipt(step).parent
        # The folder is listed, since NFS would remember that a file of a given name was absent.
        folder.mkdir(parents=True, exist_ok=True)
        while len(receipts := list(folder.glob("[0-9]*.json"))) < self._world.size - 1:
            time.sleep(_POLL_SECONDS)
        listings = [json.loads(receipt.read_text("utf-8")) for receipt in receipts]
        files.remove(folder)
        return {name: each for listing in listings for name, each in listing.items()}

    def deletable(self) -> list[int]:
        return list(self._home.listed())

    def describe(self, step: int | None = None) -> str:
        # Nothing is listed, as this words the error when the home cannot be reached.
        for home, last in sorted(self._inherited.items(), key=lambda each: each[1]):
            if step and step <= last:
                return self._home_at(home).describe(step)
        return self._home.describe(step)

    def delete(self, step: int) -> None:
        self._home.delete(step)

    def set_aside(self, after: int) -> str:
        """Moves later checkpoints out of the way with a copy of the metrics, and says where to."""
        self._inherited = {home: min(last, after) for home, last in self._inherited.items()}
        with self._run.editing() as state:
            state.checkpoint, state.inherited_checkpoints = after, self._inherited
        metrics = self._run.metrics_file
        return self._home.set_aside(after, [metrics] if metrics.exists() else [])
