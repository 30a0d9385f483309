"""The one folder for what is slow to make and safe to delete."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path


def cache_folder(setting: str | None = None) -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(setting) if setting else Path(base, "twinstep").absolute()


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Waits until no other process builds in `folder`."""
    with (folder / "lock").open("a") as file:
        # On a file system without locks, ranks merely do the same work twice.
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        yield
