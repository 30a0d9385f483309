"""Finds the splits that a table names for its own rows, in a column or in its paths."""

import posixpath
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from twinstep import terminal
from twinstep.data.images.source import Split
from twinstep.data.images.split_folders import splits_named_in
from twinstep.data.in_memory import fingerprint
from twinstep.data.index import Index
from twinstep.data.split_names import SPLITS, split_named, splits_among_classes
from twinstep.errors import listing


def splits_of_rows(
    folders: Sequence[str], stated: Sequence[str]
) -> tuple[np.ndarray, dict[str, Any]]:
    """Returns each row's place in `SPLITS`, and notes, from its folder and its `split` column.

    A row that names no split is for training. The note `inner splits` lists the names, if they are
    of several splits, and `rows are split` says that they leave no doubt.
    """
    keys, named = stated, {name: split for name in set(stated) if (split := split_named(name))}
    if len(set(named.values())) > 1:
        found, is_clear = sorted(named), True
    else:
        distinct = set(folders)
        start = posixpath.commonprefix([f"{each}/" for each in distinct]).rfind("/") + 1
        tops = {each: each[start:].partition("/")[0] for each in distinct}
        among = splits_among_classes(set(tops.values()))
        keys, named = folders, {each: among[top] for each, top in tops.items() if top in among}
        found, is_clear = splits_named_in(distinct), len(named) == len(distinct)
    numbers = {name: SPLITS.index(split) for name, split in named.items()}
    places = np.array([numbers.get(key, 0) for key in keys], np.int8)
    is_clear = is_clear and bool(places.any() and not places.all())
    return places, {"inner splits": found, "rows are split": is_clear}


def parted(whole: Split, index: Index) -> list[Split | None]:
    """Returns the training, validation and test rows of a table, and says how many each has."""
    parts: list[Split | None] = []
    for place, name in enumerate(SPLITS):
        rows = np.flatnonzero(index.columns["splits"].array == place).astype(np.int32)
        part = replace(whole, digest=whole.digest + fingerprint(rows), rows=rows)
        parts.append(part if len(rows) else None)
        if len(rows):
            terminal.say(f"{name}: {len(rows):,} example(s), as the table's rows say")
    return parts


def warn_of_pooled_splits(where: object, index: Index) -> None:
    """Warns if the training examples come from folders or tables that are named like splits."""
    if names := index.notes.get("inner splits"):
        terminal.warn(
            f"The training examples in {where} come from {listing(names, 4)}, which are not kept "
            "apart. If those are splits, give each its own folder or table, and name them with "
            "dataset.root=… and dataset.val_root=…"
        )
