"""Defines the places where a run's checkpoints live: a folder, or a folder in a bucket.

In either, the ranks first write a checkpoint into a folder in `partial`, which they all share.
"""

import secrets
import shlex
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path

from twinstep import terminal
from twinstep.host import files
from twinstep.runs import storage
from twinstep.runs.checkpoint_files import MANIFEST, BucketCheckpoint, Checkpoint

PARTIAL = "checkpoints.partial"


class FolderHome:
    """Publishes a checkpoint by renaming its folder."""

    def __init__(self, path: Path) -> None:
        self._path, self._published, self.partial = path, path / "checkpoints", path / PARTIAL

    def describe(self, step: int | None = None) -> str:
        return terminal.pasteable(self._published / str(step or ""))

    def listed(self) -> dict[int, Checkpoint]:
        paths = self._published.iterdir() if self._published.is_dir() else ()
        return {int(path.name): Checkpoint(path) for path in paths if path.name.isdecimal()}

    def make_durable(self, step: int, names: Collection[str]) -> None:
        for name in names:
            files.sync(self.partial / str(step) / name)

    def publish(self, step: int) -> None:
        staged = self.partial / str(step)
        for folder in (*filter(Path.is_dir, staged.rglob("*")), staged):
            files.sync(folder)
        self._published.mkdir(exist_ok=True)
        staged.rename(self._published / str(step))
        files.sync(self._published)

    def clear_unpublished(self) -> None:
        files.remove(self.partial)

    def delete(self, step: int) -> None:
        # It is renamed first, so that a kill leaves no partial checkpoint among the whole ones.
        doomed = self.partial / f"deleted-{step}"
        self.partial.mkdir(exist_ok=True)
        (self._published / str(step)).rename(doomed)
        files.remove(doomed)

    def set_aside(self, after: int, others: Collection[Path]) -> str:
        parent = self._path / "checkpoints.aside"
        parent.mkdir(parents=True, exist_ok=True)
        aside = Path(tempfile.mkdtemp(prefix=f"after-{after}-", dir=parent))
        aside.chmod(parent.stat().st_mode)
        for step, checkpoint in self.listed().items():
            if step > after:
                checkpoint.path.rename(aside / str(step))
        for path in others:
            shutil.copy(path, aside)
        return terminal.pasteable(aside)


class BucketHome:
    """Publishes a checkpoint by uploading its manifest last, since a bucket cannot rename.

    A step's files count as a checkpoint exactly as long as the manifest is among them.
    """

    def __init__(self, url: str, partial: Path, downloads: Path | None) -> None:
        self._url, self._published = url, f"{url}/checkpoints"
        self.partial, self._downloads = partial, downloads

    def describe(self, step: int | None = None) -> str:
        return shlex.quote(self._folder(step) if step else self._published)

    def listed(self) -> dict[int, Checkpoint]:
        steps = filter(self._is_published, self._steps())
        return {step: BucketCheckpoint(self._folder(step), self._downloads) for step in steps}

    def make_durable(self, step: int, names: Collection[str]) -> None:
        storage.upload(self.partial / str(step), self._folder(step), names)

    def publish(self, step: int) -> None:
        self.make_durable(step, [MANIFEST])

    def clear_unpublished(self) -> None:
        for step in self._steps():
            if not self._is_published(step):
                storage.remove(self._folder(step))

    def delete(self, step: int) -> None:
        storage.remove(self._folder(step), [MANIFEST])
        storage.remove(self._folder(step))

    def set_aside(self, after: int, others: Collection[Path]) -> str:
        aside = f"{self._url}/checkpoints.aside/after-{after}-{secrets.token_hex(4)}"
        for step in self.listed():
            if step > after:
                names = set(storage.files_under(self._folder(step))) - {MANIFEST}
                storage.copy(self._folder(step), f"{aside}/{step}", names)
                storage.copy(self._folder(step), f"{aside}/{step}", [MANIFEST])
                self.delete(step)
        for path in others:
            storage.upload(path.parent, aside, [path.name])
        return shlex.quote(aside)

    def _folder(self, step: int) -> str:
        return f"{self._published}/{step}"

    def _steps(self) -> list[int]:
        return [int(name) for name in storage.children(self._published) if name.isdecimal()]

    def _is_published(self, step: int) -> bool:
        return storage.exists(f"{self._folder(step)}/{MANIFEST}")
