"""Finds out whether a folder is the same one for every rank."""

import contextlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any


def nearest_existing(folder: Path) -> Path:
    """Returns a folder if it exists, and otherwise the one in which it would be made."""
    folder = folder.absolute()
    return next(each for each in (folder, *folder.parents) if _exists(each))


def ranks_apart(folder: Path, rank: int, gather: Callable[[Any], list[Any]]) -> list[int]:
    """Returns the ranks that do not find in their `folder` what rank 0 writes in its own.

    Every rank must call it. If rank 0 cannot write there, all ranks are returned.
    """
    with contextlib.ExitStack() as stack:
        probe = None
        if rank == 0:
            with contextlib.suppress(OSError):
                file = tempfile.NamedTemporaryFile(prefix=".", dir=nearest_existing(folder))  # noqa: SIM115
                probe = stack.enter_context(file).name
        first, probe = gather([str(folder), probe])[0]
        found = gather(first == str(folder) and bool(probe) and _exists(Path(probe)))
    return [each for each, sees in enumerate(found) if not sees]


def _exists(path: Path) -> bool:
    with contextlib.suppress(OSError):  # A parent may be closed to this user.
        return path.exists()
    return False
