"""Copies the samples of some shards into the cache, where they have random access."""

import hashlib
import threading
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from twinstep.config.validation import is_url
from twinstep.data.columns import TextsWriter
from twinstep.data.images.captioned.shards import Shards, has_no_samples
from twinstep.data.images.captioned.text import suspects
from twinstep.data.images.captioned.windows import TarShards
from twinstep.data.images.source import Split
from twinstep.data.index import Index, IndexBuilder, IndexContents, indexed
from twinstep.data.lanes import report_damage
from twinstep.errors import UsageError
from twinstep.host import files
from twinstep.host.cache import cache_folder


def copied(shards: TarShards, cache: str | None, skip_damaged: bool) -> tuple[Split, Index]:
    """Returns the shards as a split, and its index, whose column `pictures` holds their hashes."""
    folder, fields = cache_folder(cache) / "shards", shards.fields
    # A remote file has no stamp to watch, so its first samples stand in for one.
    opening = next(shards.windows(0, 0, threading.Event())).samples
    known = [(each.picture_hash, each.caption) for each in opening]
    settings = shards.locations, shards.sizes, known, fields.image, fields.caption
    place = Path(shards.locations[0].replace("://", ":/"))
    index = indexed(cache, place, partial(_copy, shards, folder), *settings, task="Copying")
    for damage in index.notes["damage"]:
        report_damage(damage, skip_damaged)
    spans, in_json = index.columns["spans"], index.columns["in_json"]
    paths, ends = [folder / index.digest], [len(spans.array)]
    store = _Copy(paths, ends, index.texts("names"), spans, fields, in_json)
    return Split(store, index.digest), index


class _Copy(Shards):
    def name(self, row: int) -> str:
        return self.names[row]


def _copy(shards: TarShards, folder: Path, builder: IndexBuilder) -> IndexContents:
    names, damage, pictures, in_json = TextsWriter(), [], [], []
    spans: list[list[tuple[int, int]]] = []
    builder.meter.total = len(shards)
    with (partial_copy := builder.scratch / "copy").open("wb") as file:
        file.write(b"\0")  # The offset 0 marks a member that is missing.
        for number, location in enumerate(shards.locations):
            if not is_url(location):
                builder.watch(Path(location))
            for window in shards.windows(number, 0, threading.Event()):
                damage += [window.damage] if window.damage else []
                for sample in window.samples:
                    names.append(sample.name)
                    pictures.append(sample.picture_hash)
                    in_json.append(sample.in_json)
                    spans.append([_added(file, sample.picture), _added(file, sample.caption)])
                    builder.digest(pictures[-1], hashlib.sha256(sample.caption or b"").hexdigest())
                    builder.meter.tick()
            builder.meter.done += 1
    table = np.array(spans, np.int64).reshape(-1, 2, 2)
    if not (lengths := np.where(table[:, 0, 1], table[:, 1, 1], 0)).any():
        if damage:
            raise UsageError(
                f"{damage[0]} That leaves its split empty. Fetch it again or remove it."
            )
        raise has_no_samples(shards.locations[0])
    folder.mkdir(exist_ok=True)
    files.sync(partial_copy)
    partial_copy.replace(folder / builder.hash.hexdigest())
    columns = {
        "spans": table,
        "in_json": np.array(in_json),
        "pictures": np.array(pictures, np.uint64),
    }
    return names.columns("names") | columns, suspects(lengths) | {"damage": damage}


def _added(file: IO[bytes], content: bytes | None) -> tuple[int, int]:
    return (0, 0) if content is None else (file.tell(), file.write(content))
