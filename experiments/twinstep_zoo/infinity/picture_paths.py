"""Decides whether the records' relative paths start from their own folder or the working one."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

from twinstep import UsageError, terminal
from twinstep.caching import IndexBuilder, IndexContents, TextsWriter, evenly_spaced, indexed
from twinstep.datasets import in_format_1
from twinstep.files import Column, read_table

PATH = Column("", ["image_path"])
SAMPLED = 1000
"""Sets how many paths of each file are looked up, since that is done at every start."""
_BESIDE = ("", "images", "Images")


def starting_folder(files: Sequence[Path], encoding: str | None, cache: str | None) -> str | None:
    """Returns the working folder if the paths start there, and None if they start at the records.

    Raises `UsageError` if both would do, and give other pictures.
    """
    build = functools.partial(_sample, files, encoding)
    sample = indexed(cache, files[0], build, "relative paths", *files, encoding, SAMPLED).notes
    working, conflicts = Path.cwd(), []
    only_working: list[str] = []
    only_beside: list[str] = []
    for file in files:
        for line, name in sample[str(file)]:
            beside = next((p for each in _BESIDE if _is_file(p := file.parent / each / name)), None)
            there = working / name if _is_file(working / name) else None
            if beside and there and not beside.samefile(there):
                conflicts.append(f"{file}, line {line}, may mean {beside} or {there}.")
            elif bool(beside) != bool(there):
                found = only_beside if beside else only_working
                found.append(f"{file}, line {line}, names {beside or there}")
    if only_working and only_beside:
        conflicts.append(f"{only_beside[0]}, but {only_working[0]}.")
    if conflicts:
        doubt = (
            f"It is unclear where the pictures' paths start: {conflicts[0]} Name the folder with "
            "dataset.images=…, which is . for the working folder."
        )
        if not in_format_1():
            raise UsageError(doubt)
        terminal.warn(f"{doubt} This run goes on from the records' folder.")
    elif only_working:
        terminal.say(f"The pictures' paths start from the working folder, {working}")
        return str(working)
    return None


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113  It takes a name that is too long for absent.


def _sample(files: Sequence[Path], encoding: str | None, builder: IndexBuilder) -> IndexContents:
    notes = {}
    for file in files:
        builder.watch(file)
        names, lines = TextsWriter(), []
        for line, (name,) in read_table(file, [PATH], encoding):
            if isinstance(name, str) and not (name := name.strip()).startswith("/"):
                names.append(name.replace("\\", "/").encode(errors="replace").decode())
                lines.append(line)
        notes[str(file)] = [(lines[n], names[n]) for n in evenly_spaced(len(lines), SAMPLED)]
    return {}, notes
