"""Finds the shards and tables under a dataset's root that its layout does not use."""

import os
from collections.abc import Collection
from functools import partial
from pathlib import Path

from twinstep.data import tables
from twinstep.data.images.captioned import places
from twinstep.data.index import IndexBuilder, IndexContents, indexed
from twinstep.data.skipped import Skipped
from twinstep.data.tree import visible_entries

SUFFIXES = {"shards": places.SUFFIXES, "table": tables.SUFFIXES}
_LEVELS = 4


def files_below(root: Path, form: str, cache: str | None) -> list[str]:
    """Names the files of a form, or of both for `auto`, in `root` and three levels below it."""
    task = "Looking for further shards and tables in"
    names = indexed(cache, root, partial(_look, root), "further files", task=task).notes["names"]
    return [name for name in names if form == "auto" or name.lower().endswith(SUFFIXES[form])]


def report_strays(root: Path, known: Collection[Path], form: str, cache: str | None) -> None:
    """Counts the files that are neither among the `known` paths nor inside one of them."""
    skipped, paths = Skipped(), {path.absolute() for path in known}
    for name in files_below(root, form, cache):
        if (path := (root / name).absolute()) not in paths and paths.isdisjoint(path.parents):
            what = "further shard(s) or table(s), which a pattern in dataset.root can name"
            skipped.add(what, name)
    skipped.report(root)


def _look(root: Path, builder: IndexBuilder) -> IndexContents:
    suffixes = (*SUFFIXES["shards"], *SUFFIXES["table"])
    names, pending = [], [""]
    while pending:
        builder.watch(root / (prefix := pending.pop()))
        if prefix and not os.access(root / prefix, os.R_OK | os.X_OK):
            continue
        for entry in visible_entries(root / prefix):
            builder.meter.tick()
            if not entry.is_dir():
                names += [prefix + entry.name] if entry.name.lower().endswith(suffixes) else []
            elif prefix.count("/") + 1 < _LEVELS:
                pending.append(f"{prefix}{entry.name}/")
    return {}, {"names": sorted(names)}
