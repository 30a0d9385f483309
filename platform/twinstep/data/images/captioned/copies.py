"""Copies the samples of some shards into the cache, where they have random access."""

import filecmp
import hashlib
import threading
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from twinstep.config.validation import is_url
from twinstep.data import remote
from twinstep.data.columns import TextsWriter
from twinstep.data.images.captioned.shards import Shards, has_no_samples
from twinstep.data.images.captioned.text import suspects
from twinstep.data.images.captioned.windows import NO_PICTURE, TarShards
from twinstep.data.images.source import Split
from twinstep.data.index import Index, IndexBuilder, IndexContents, indexed
from twinstep.data.lanes import report_damage
from twinstep.data.skipped import Skipped
from twinstep.errors import UsageError
from twinstep.host import files
from twinstep.host.cache import cache_folder


def copied(shards: TarShards, cache: str | None, skip_damaged: bool) -> tuple[Split, Index]:
    """Returns the shards as a split, and its index, whose column `pictures` holds their hashes."""
    folder, fields = cache_folder(cache) / "shards", shards.fields
    stamps = remote.stamps([each for each in shards.locations if is_url(each)])
    settings = shards.locations, shards.sizes, stamps, fields.image, fields.caption
    place = Path(shards.locations[0].replace("://", ":/"))
    index = indexed(cache, place, partial(_copy, shards, folder), *settings, task="Copying")
    for damage in index.notes["damage"]:
        report_damage(damage, skip_damaged)
    Skipped(index.notes["skipped"]).report("the shards that were copied")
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
    builder.meter.total, skipped = len(shards), Skipped()
    with (partial_copy := builder.scratch / "copy").open("wb") as file:
        file.write(b"\0")  # The offset 0 marks a member that is missing.
        for number, location in enumerate(shards.locations):
            if not is_url(location):
                builder.watch(Path(location))
            for window in shards.windows(number, 0, threading.Event()):
                damage += [window.damage] if window.damage else []
                for key in window.no_picture:
                    skipped.add(NO_PICTURE, key)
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
    copy = folder / builder.hash.hexdigest()
    # The same samples from another place have the same copy, whose index must stay fresh.
    if not (copy.exists() and filecmp.cmp(copy, partial_copy, shallow=False)):
        files.sync(partial_copy)
        partial_copy.replace(copy)
    builder.watch(copy)
    columns = {
        "spans": table,
        "in_json": np.array(in_json),
        "pictures": np.array(pictures, np.uint64),
    }
    notes = {"damage": damage, "skipped": skipped.notes}
    return names.columns("names") | columns, suspects(lengths) | notes


def _added(file: IO[bytes], content: bytes | None) -> tuple[int, int]:
    return (0, 0) if content is None else (file.tell(), file.write(content))
