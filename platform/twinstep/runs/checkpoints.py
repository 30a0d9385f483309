"""Publishes, finds, checks and sets aside checkpoints on disk."""

import hashlib
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twinstep import terminal
from twinstep.contracts.backend import read_state
from twinstep.contracts.tensors import Shape, Tensors, require_written
from twinstep.host import files, formats, redaction
from twinstep.runs.folder import RunFolder

MANIFEST = "manifest.json"
STATE = "state"


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    def manifest(self) -> dict[str, Any]:
        manifest = formats.read_versioned(self.path / MANIFEST)
        if manifest.pop("checksum", None) != _checksum(manifest):
            raise ValueError(f"{MANIFEST} fails its checksum")
        return manifest

    def state(self) -> Tensors:
        manifest = self.manifest()
        return read_state(manifest["backend"], self.path / STATE, manifest["layout"])

    def damage(self, rank: int = 0, ranks: int = 1) -> str | None:
        """Says what is wrong with this rank's share of the files, or returns None."""
        try:
            for name, expected in list(self.manifest()["files"].items())[rank::ranks]:
                found = _describe(self.path / name)
                if found["bytes"] != expected["bytes"]:
                    return f"{name} has {found['bytes']} bytes, not {expected['bytes']}"
                if found != expected:
                    return f"{name} fails its checksum"
        except (OSError, ValueError) as error:
            return str(error)
        return None


def _checksum(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()


def _describe(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {"bytes": path.stat().st_size, "sha256": digest}


class FolderStore:
    """Keeps a run's checkpoints. New ones go to its home: the run folder or `checkpoint.dir`.

    Earlier homes are inherited up to some step. They are read but never changed, because a copy
    of the run may share them.
    """

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        state = run.state()
        self._home = run.path / state.checkpoint_home
        self._inherited = state.inherited_checkpoints
        self.published = self._home / "checkpoints"
        self._partial = self._home / "checkpoints.partial"

    def own(self) -> dict[int, Checkpoint]:
        return _listed(self.published)

    def all(self) -> dict[int, Checkpoint]:
        """Returns the run's own and inherited checkpoints by step, newest first."""
        found = {
            step: checkpoint
            for home, last in self._inherited.items()
            for step, checkpoint in _listed(self._run.path / home / "checkpoints").items()
            if step <= last
        }
        return dict(sorted((found | self.own()).items(), reverse=True))

    def staging(self, step: int) -> Path:
        return self._partial / str(step)

    def clear_staging(self) -> None:
        files.remove(self._partial)

    def publish(self, step: int, contents: dict[str, Any], shapes: dict[str, Shape]) -> None:
        staged = self.staging(step)
        require_written(read_state(contents["backend"], staged / STATE, contents["layout"]), shapes)
        written = sorted(staged.rglob("*"))
        for path in written:
            files.sync(path)
        listed = {str(p.relative_to(staged)): _describe(p) for p in written if p.is_file()}
        manifest = {
            "format_version": formats.FORMAT_VERSION,
            "step": step,
            **redaction.hidden(contents),  # The checksum is of what is written.
            "files": listed,
        }
        files.write_json(staged / MANIFEST, manifest | {"checksum": _checksum(manifest)})
        files.sync(staged)
        self.published.mkdir(exist_ok=True)
        staged.rename(self.published / str(step))
        files.sync(self.published)
        with self._run.editing() as state:
            state.checkpoint = step

    def deletable(self) -> list[int]:
        return list(self.own())

    def describe(self, step: int | None = None) -> str:
        if step is None:
            return terminal.pasteable(self.published)
        # Rank 0 may still be publishing what the other ranks have finished writing.
        found = self.all().get(step)
        return terminal.pasteable(found.path if found else self.published / str(step))

    def delete(self, step: int) -> None:
        # It is renamed first, so that a kill leaves no partial checkpoint among the whole ones.
        doomed = self._partial / f"deleted-{step}"
        self._partial.mkdir(exist_ok=True)
        (self.published / str(step)).rename(doomed)
        files.remove(doomed)

    def set_aside(self, after: int) -> Path:
        """Moves later checkpoints out of the run's way, and returns where to."""
        self._inherited = {home: min(last, after) for home, last in self._inherited.items()}
        with self._run.editing() as state:
            state.checkpoint, state.inherited_checkpoints = after, self._inherited
        parent = self._home / "checkpoints.aside"
        parent.mkdir(parents=True, exist_ok=True)
        aside = Path(tempfile.mkdtemp(prefix=f"after-{after}-", dir=parent))
        aside.chmod(parent.stat().st_mode)
        for step, checkpoint in self.own().items():
            if step > after:
                checkpoint.path.rename(aside / str(step))
        return aside


def _listed(folder: Path) -> dict[int, Checkpoint]:
    paths = folder.iterdir() if folder.is_dir() else ()
    return {int(path.name): Checkpoint(path) for path in paths if path.name.isdecimal()}
