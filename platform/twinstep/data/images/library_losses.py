"""Counts what Hugging Face's `datasets` library, or our use of its tables, leaves out."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from twinstep import terminal
from twinstep.data.images.decoding import is_image
from twinstep.data.images.files import why_unread
from twinstep.data.skipped import Skipped
from twinstep.data.tree import walk

_NOT_EXAMPLES = ("metadata.", "readme.", "license", "dataset_info")
_CONTAINERS = (".zip", ".tar", ".gz", ".parquet", ".arrow")


def report_unloaded_files(root: Path, tables: Iterable[Any], column: str) -> None:
    """Warns of the files under `root` that no row names, which `load_dataset` drops in silence."""
    import pyarrow.compute as pc

    loaded = set()
    for table in (each for each in tables if column in each.column_names):
        paths = pc.struct_field(table.data.column(column), "path").drop_null().to_pylist()
        loaded |= set(map(os.path.realpath, paths))
    skipped = Skipped()
    for name in (prefix + each for prefix, found in walk(root) for each in found.files):
        base = Path(name).name.lower()
        if base.startswith(_NOT_EXAMPLES) or base.endswith(_CONTAINERS):
            continue
        if os.path.realpath(root / name) not in loaded:
            unlisted = "picture(s) that the library put in no split, or that the metadata lacks"
            skipped.add(unlisted if is_image(name) else why_unread(name), name)
    skipped.report(root)


def report_further_captions(where: str, table: Any, column: str) -> None:
    import pyarrow.compute as pc

    if (values := table[:][column]).type.num_fields != 1 or not hasattr(values.type, "value_type"):
        return
    counts = pc.list_value_length(values).fill_null(0).to_numpy()
    if further := int((counts - 1).clip(0).sum()):
        terminal.warn(f"In {where}, skipped {further:,} caption(s) after each picture's first.")
