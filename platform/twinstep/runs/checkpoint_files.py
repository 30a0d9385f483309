"""Reads and checks one checkpoint, which is in a folder or in a bucket."""

import contextlib
import functools
import hashlib
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from twinstep import terminal
from twinstep.contracts.backend import read_state
from twinstep.contracts.tensors import Tensors
from twinstep.host import files, formats
from twinstep.host.cache import cache_folder, locked
from twinstep.runs import storage

MANIFEST = "manifest.json"
STATE = "state"

Listing = dict[str, dict[str, Any]]
"""Holds the size and the SHA-256 of files, by their paths in a checkpoint."""

_SECONDS_IN_CACHE = 24 * 3600


class Checkpoint:
    url: str | None = None

    def __init__(self, path: Path) -> None:
        self._path = path

    @property
    def path(self) -> Path:
        """Returns the folder that the files are read from."""
        return self._path

    def manifest(self) -> dict[str, Any]:
        manifest = formats.read_versioned(self.path / MANIFEST)
        if manifest.pop("checksum", None) != checksum(manifest):
            raise ValueError(f"{MANIFEST} fails its checksum")
        return manifest

    def state(self) -> Tensors:
        manifest = self.manifest()
        return read_state(manifest["backend"], self.path / STATE, manifest["layout"])

    def damage(self, rank: int = 0, ranks: int = 1) -> str | None:
        """Says what is wrong with this rank's share of the files, or returns None."""
        try:
            share = dict(list(self.manifest()["files"].items())[rank::ranks])
            return self._damage_in(share, alone=ranks == 1)
        except (OSError, ValueError) as error:
            return str(error)

    def _damage_in(self, share: Listing, alone: bool) -> str | None:
        return next(filter(None, (self._fault(*each) for each in share.items())), None)

    def _fault(self, name: str, expected: dict[str, Any]) -> str | None:
        found = describe(self.path / name)
        if found["bytes"] != expected["bytes"]:
            return f"{name} has {found['bytes']} bytes, not {expected['bytes']}"
        return None if found == expected else f"{name} fails its checksum"


class BucketCheckpoint(Checkpoint):
    """Reads a checkpoint in a bucket from a copy, which `damage` downloads as it checks it."""

    url: str

    def __init__(self, url: str, downloads: Path | None = None) -> None:
        """Takes the folder that gets the copy. By default that is in the cache."""
        self.url, self._downloads = url, downloads

    @functools.cached_property
    def path(self) -> Path:
        """Returns the copy, which is named after the manifest since a step can be saved anew."""
        manifest = storage.read(f"{self.url}/{MANIFEST}")
        folder = (self._downloads or _tidied_cache()) / hashlib.sha256(manifest).hexdigest()[:16]
        with _room_for(self.url):
            folder.mkdir(parents=True, exist_ok=True)
            files.write_text(folder / MANIFEST, manifest.decode())
        return folder

    def _damage_in(self, share: Listing, alone: bool) -> str | None:
        if outside := [n for n in share if Path(n).is_absolute() or ".." in Path(n).parts]:
            return f"{MANIFEST} names {outside[0]}, which is outside the checkpoint"
        # Processes that each need every file download them once, and then check them together.
        with _room_for(self.url), locked(self.path) if alone else contextlib.nullcontext():
            if absent := [name for name in share if not (self.path / name).exists()]:
                terminal.say(f"Downloading {self.url} to {terminal.pasteable(self.path)}")
                storage.download(self.url, self.path, absent)
        return super()._damage_in(share, alone)

    def _fault(self, name: str, expected: dict[str, Any]) -> str | None:
        if not super()._fault(name, expected):
            return None
        storage.download(self.url, self.path, [name])  # Perhaps only the copy is at fault.
        return super()._fault(name, expected)


@contextlib.contextmanager
def _room_for(url: str) -> Iterator[None]:
    """Keeps a full or read-only disk here from being taken for damage in the bucket."""
    try:
        yield
    except OSError as error:
        if not error.errno:
            raise  # The bucket lacks a file.
        raise storage.StorageError(f"{url} cannot be downloaded: {error}.") from None


def _tidied_cache() -> Path:
    """Returns the cache of downloaded checkpoints, rid of those that were not used for a day."""
    cache = cache_folder() / "checkpoints"
    for copy in cache.glob("*"):
        with contextlib.suppress(OSError):
            if time.time() - copy.stat().st_mtime > _SECONDS_IN_CACHE:
                files.remove(copy)
    return cache


def checksum(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()


def describe(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {"bytes": path.stat().st_size, "sha256": digest}
