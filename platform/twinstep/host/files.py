"""Writes files and replaces folders so that a kill cannot leave them half done."""

import contextlib
import ctypes
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from twinstep.errors import UsageError
from twinstep.host import redaction


def sync(path: Path) -> None:
    """Flushes a file, or a folder's list of entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Yields a hidden file to write, which takes the place of `path` if the block succeeds.

    It lies beside `path`, or in the folder `scratch` on the same file system.
    """
    partial = (scratch or path.parent) / f".{path.name[:40]}.{secrets.token_hex(4)}"
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Writes a UTF-8 file atomically, so that a reader sees either the old text or all the new."""
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    """Writes a JSON file atomically, with placeholders instead of the command's secrets."""
    write_text(path, json_text(redaction.hidden(value), indent=1, ensure_ascii=False) + "\n")


def json_text(value: Any, **options: Any) -> str:
    """Returns standard JSON. Infinity is written as `1e999`, and NaN is refused."""

    def standard(match: re.Match[str]) -> str:
        if match[0] == "NaN":
            raise ValueError("NaN cannot be written as JSON.")
        return "1e999" if match[0] == "Infinity" else match[0]

    text = json.dumps(value, **options)
    if "Infinity" not in text and "NaN" not in text:
        return text
    return re.sub(r'"(?:\\.|[^"\\])*"|Infinity|NaN', standard, text)


def remove(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)


def replace_folder(new: Path, target: Path) -> None:
    """Puts `new` in the place of `target`. No reader ever sees a mixture of the two."""
    old = replaced(target)
    if not (target.exists() and _exchange(new, target)):
        if target.exists():
            remove(old)
            target.rename(old)
        new.rename(target)
    sync(target.parent)
    remove(new)
    remove(old)


def replaced(target: Path) -> Path:
    """Returns where the old folder is kept during a replacement, if names cannot be swapped."""
    return target.with_name(f".{target.name}.old")


def _exchange(first: Path, second: Path) -> bool:
    at_cwd, rename_exchange = -100, 2
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(rename and not rename(at_cwd, bytes(first), at_cwd, bytes(second), rename_exchange))


def make_folder(path: Path) -> list[Path]:
    """Makes a folder with its parents, and returns those that were new, deepest first."""
    made = [each for each in (path, *path.parents) if not each.exists()]
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"{path} cannot be made: {error.strerror}. Set run.root=…") from None
    return made


def remove_if_empty(folders: list[Path]) -> None:
    with contextlib.suppress(OSError):
        for folder in folders:
            folder.rmdir()
