"""Implements `dataset=merlot_records`, which reads the original's pretraining TFRecords."""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from twinstep import Data, Dataset, UsageError, shards, terminal
from twinstep.caching import evenly_spaced
from twinstep.datasets import Skipped, report_splits, stable_hash
from twinstep.settings import OPERATIONAL, Count, DataPath, Folder, Positive, SettingError, Within
from twinstep_zoo.merlot_reserve.data.record import (
    CHECKSUM_BYTES,
    DamagedRecord,
    Record,
    check_libraries,
)
from twinstep_zoo.merlot_reserve.data.record_stream import RecordLanes, RecordShards
from twinstep_zoo.merlot_reserve.data.recorded import Recording, Recordings
from twinstep_zoo.merlot_reserve.data.settings import PUBLISHED, facts_of
from twinstep_zoo.merlot_reserve.data.tfrecords import (
    RETRIES,
    RecordFiles,
    Sizes,
    by_split,
    find_files,
)

MAX_COPIED_BYTES = 64 * 2**30
MOST_INDEXED_FILES, MOST_INDEXED_BYTES = 10_000, 2**42
"""Limits the files that are indexed without a warning."""
_HELD_OUT_BY_DEFAULT = 4
_SAMPLED_FILES, _SAMPLED_BYTES, _SAMPLED_RECORDS = 4, 4 * 2**20, 32


@dataclass(frozen=True, kw_only=True)
class MerlotRecords(Dataset):
    """Reads files named like `train00000of32800.tfrecord`, as the original's scripts write them."""

    root: DataPath
    """Names a folder, a file or a pattern, which may be at an `s3://`, `gs://` or `hf://` URL."""
    val_root: DataPath | None = None
    """Names the held-out files in the same forms, unless `root` has them under names with `val`."""
    val_fraction: Annotated[float, Within(0, 0.9)] = 0.1
    """Holds out the last files if none is named as held out. The default takes at most four."""
    random_text: bool = True
    """Trains on each record's unrelated prose too, as the stream `random_text`."""
    stream: bool | None = None
    """Reads the training files in order, without an index. By default, those at a URL are."""
    lanes: Positive = 128
    """Limits how many files a stream reads at once, over all ranks. A batch draws on them all."""
    shuffle_mb: Annotated[int, Within(1, 4096)] = 16
    """Sets how many MiB of a file each lane of a stream shuffles at a time."""
    retries: Annotated[Count, OPERATIONAL] = RETRIES
    """Sets how often a failed request for a part of a remote file is repeated."""
    skip_damaged: Annotated[bool, OPERATIONAL] = False
    """Gives a damaged record no weight, and uses a broken file as far as it is whole."""
    cache: Annotated[Folder | None, OPERATIONAL] = None
    """Names the folder for indexes and copies. The default is `$XDG_CACHE_HOME/twinstep`."""

    def __post_init__(self) -> None:
        for key in ("lanes", "shuffle_mb"):
            if self._has(key) and not self.streams:
                raise SettingError(f"{key} has no effect without dataset.stream=true.")
        if self._has("retries") and not any(map(shards.is_url, self._roots.values())):
            raise SettingError("retries has no effect on files that are not at a URL.")
        if self._has("val_fraction") and self.val_root:
            raise SettingError("val_fraction has no effect with dataset.val_root.")

    def _has(self, key: str) -> bool:
        """Says whether a key has another value than its default."""
        return bool(getattr(self, key) != getattr(MerlotRecords, key))

    @property
    def _roots(self) -> dict[str, str]:
        return {"root": self.root} | ({"val_root": self.val_root} if self.val_root else {})

    @property
    def streams(self) -> bool:
        return shards.is_url(self.root) if self.stream is None else self.stream

    def check(self) -> None:
        check_libraries()
        for key, root in self._roots.items():
            if shards.is_url(root):
                shards.check_url(f"dataset.{key}", root)
            else:
                find_files(key, root, Skipped())

    def open(self) -> Data:
        train, val, test = self._splits()
        held_out = self._held_out(val) if val else None
        records: RecordFiles | Sequence[Record] = ()
        digests, lanes = [held_out and held_out.digest], None
        if train and self.streams:
            reader = RecordShards([*train], [*train.values()], self.shuffle_mb << 20, self.retries)
            records = self._first_records(reader)
            checksums = [each.content[-CHECKSUM_BYTES:].hex() for each in records]
            digests.append(ascii((shards.relative_names(train), reader.sizes, checksums)))
            places = f"{stable_hash(*digests, self.shuffle_mb):016x}"
            lanes = RecordLanes(reader, places, self.lanes, self.skip_damaged)
            terminal.say(f"Streaming {len(train):,} file(s) of {lanes.size / 2**20:,.0f} MiB")
        elif train:
            self._warn_of_slow_index(train)
            records = self._indexed(train)
            digests.append(records.digest)
        segments = self._segments_in(records or held_out or self._held_out(test or train))

        def source(records: RecordFiles | Sequence[Record]) -> Recordings:
            return Recordings(records, segments, self.skip_damaged)

        return Data(
            source(records),
            source(held_out) if held_out else None,
            f"{stable_hash(*digests):016x}",
            facts_of(PUBLISHED) | {"prose": self.random_text},
            further={"test": lambda: source(self._held_out(test))} if test else {},
            stream=lanes,
        )

    def _splits(self) -> tuple[Sizes, Sizes, Sizes]:
        files = find_files("root", self.root)
        val = find_files("val_root", self.val_root) if self.val_root else {}
        if val and not (files := {file: size for file, size in files.items() if file not in val}):
            raise UsageError("dataset.val_root names all the files of dataset.root. Name fewer.")
        splits = by_split(files)
        train = splits["train"]
        if val and splits["val"]:
            terminal.warn(f"dataset.val_root replaces those {len(splits['val']):,} val file(s).")
        elif splits["val"] and self._has("val_fraction"):
            raise UsageError("dataset.val_fraction has no effect, as some files are named val.")
        if drawn := {} if splits["val"] else val or self._last_of(train):
            report_splits(dict.fromkeys(shards.relative_names(drawn), "val"))
        val = val or splits["val"] or drawn
        return {f: size for f, size in train.items() if f not in val}, val, splits["test"]

    def _last_of(self, files: Sizes) -> Sizes:
        """Holds out whole files, since a video's records follow one another in one file."""
        count = math.ceil(round(len(files) * self.val_fraction, 6))
        if count and len(files) == 1:
            terminal.warn(
                "There is no validation, since whole files are held out and there is one."
            )
        most = len(files) - 1 if self._has("val_fraction") else _HELD_OUT_BY_DEFAULT
        return dict(list(files.items())[len(files) - min(count, most, len(files) - 1) :])

    def _indexed(self, files: Sizes) -> RecordFiles:
        return RecordFiles.open(files, self.cache, self.skip_damaged, self.retries)

    def _held_out(self, files: Sizes) -> RecordFiles:
        size = sum(each for file, each in files.items() if shards.is_url(file))
        if size > MAX_COPIED_BYTES:
            raise UsageError(
                f"The {len(files):,} held-out files have {size / 2**30:,.0f} GiB, and at most "
                f"{MAX_COPIED_BYTES // 2**30} GiB are copied to the cache. Name fewer with "
                "dataset.val_root=…, or lower dataset.val_fraction."
            )
        return self._indexed(files)

    def _warn_of_slow_index(self, files: Sizes) -> None:
        is_large = len(files) > MOST_INDEXED_FILES or sum(files.values()) > MOST_INDEXED_BYTES
        if is_large and self.stream is None:
            terminal.warn(
                f"Indexing {len(files):,} files may take hours. With dataset.stream=true, training "
                "starts at once."
            )

    def _first_records(self, reader: RecordShards) -> list[Record]:
        """Reads the start of a few files, which stands for the stream where an index is needed."""
        reader = replace(reader, window_bytes=_SAMPLED_BYTES)
        found: list[Record] = []
        for shard in evenly_spaced(len(reader), _SAMPLED_FILES):
            window = next(reader.windows(shard, 0, threading.Event()))
            if window.damage and not self.skip_damaged:
                shards.report_damage(window.damage, skip=False)
            found += window.samples[:_SAMPLED_RECORDS]
        return found

    def _segments_in(self, records: RecordFiles | Sequence[Record]) -> int:
        """Returns the segments of the first whole record, so that another layout shows at once."""
        faults = []
        for row in range(min(len(records), _SAMPLED_RECORDS)):
            recording = Recording(records[row])
            try:
                recording.moment(len(recording) - 1)
            except DamagedRecord as fault:
                faults.append(fault)
                continue
            if self.random_text and not recording.has_prose:
                raise UsageError(
                    f"{recording.record.place} has no random_text. To train without prose, add "
                    "dataset.random_text=false."
                )
            return len(recording)
        raise UsageError(
            f"dataset.root={self.root} does not begin with a whole pretraining record"
            + (f": {faults[0]}" if faults else ".")
        )
