"""Finds out which files a user's dataset reads, and fingerprints their contents."""

import contextlib
import functools
import hashlib
import inspect
import os
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from twinstep.host import packages

MOST_FILES = 200
_BLOCK, _MOST_BLOCKS = 2**20, 64
_NOT_DATA = (".py", ".pyc", ".log", ".lock")
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/")
_watchers: list[set[str]] = []
read_on_import: set[str] = set()
"""Holds the paths that the user's modules have read at their top level."""


@contextlib.contextmanager
def watching() -> Iterator[set[str]]:
    """Yields a set that collects the paths which Python opens for reading meanwhile."""
    start_watching()
    opened: set[str] = set()
    _watchers.append(opened)
    try:
        yield opened
    finally:
        _watchers.pop()


@functools.cache
def start_watching() -> None:
    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or isinstance(arguments[0], int) or arguments[2] & os.O_ACCMODE:
            return
        path = os.fsdecode(arguments[0])
        if _watchers:
            _watchers[-1].add(path)
        elif not path.endswith(_NOT_DATA) and _importing_users_module():
            read_on_import.add(os.path.abspath(path))  # noqa: PTH100

    sys.addaudithook(note)


def _importing_users_module() -> bool:
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    name, file = (frame.f_globals.get(key) if frame else None for key in ("__name__", "__file__"))
    return bool(name and file) and _is_users(str(name), str(file))


@functools.cache
def _is_users(name: str, file: str) -> bool:
    if name.startswith(("__", "platform")) or packages.is_own(name):
        return False
    return not ("site-packages" in file or file.startswith(sysconfig.get_path("stdlib")))


def digests(paths: Iterable[str]) -> dict[str, str]:
    """Fingerprints the first `MOST_FILES` data files among `paths`, by name, so they may move."""
    found: dict[str, list[str]] = defaultdict(list)
    candidates = sorted({os.path.abspath(each) for each in paths})  # noqa: PTH100
    for number, path in enumerate(map(Path, filter(_is_data, candidates))):
        if number == MOST_FILES:
            break
        found[f"the file {path.name}"].append(file_digest(path))
    return {name: "+".join(sorted(each)) for name, each in found.items()}


def _is_data(path: str) -> bool:
    if path.endswith(_NOT_DATA) or path.startswith(_SYSTEM):
        return False
    return os.path.isfile(path) and not packages.is_library(Path(path))  # noqa: PTH113


def file_digest(path: Path) -> str:
    """Hashes a file of up to 64 MiB, or a larger one's size and 64 evenly spread blocks."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    blocks = -(-size // _BLOCK)
    chosen = {n * (blocks - 1) // (_MOST_BLOCKS - 1) for n in range(_MOST_BLOCKS if size else 0)}
    with path.open("rb") as file:
        for block in sorted(chosen):
            file.seek(block * _BLOCK)
            digest.update(file.read(_BLOCK))
    return digest.hexdigest()[:16]
