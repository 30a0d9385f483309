"""Finds and locks the cache folder, which holds what is slow to make and safe to delete."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from twinstep import terminal
from twinstep.host.parts import current_part


def cache_folder(setting: str | None = None) -> Path:
    """Returns `setting` as a path if it is given, and otherwise Twinstep's cache folder.

    That is `twinstep` in `XDG_CACHE_HOME`, or else in `~/.cache`. The folder is not created.
    """
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(setting) if setting else Path(base, "twinstep").absolute()


@contextlib.contextmanager
def locked(folder: Path, name: str | None = None) -> Iterator[None]:
    """Holds a lock on the existing `folder` while it is entered, and waits for it if need be.

    With it, one process builds a cache while the others wait. A `name` chooses another lock than
    the folder's main one.
    """
    with (folder / (name or "lock")).open("a") as file:
        # On a file system without locks, ranks merely do the same work twice.
        with contextlib.suppress(OSError):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if current_part() and not name:
                    terminal.say(f"This step cannot be split. Another task is writing {folder}.")
                fcntl.flock(file, fcntl.LOCK_EX)
        yield
