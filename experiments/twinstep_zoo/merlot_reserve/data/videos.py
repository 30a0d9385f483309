"""Implements `dataset=videos`, which cuts subtitled videos into segments once and caches them."""

import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np

from twinstep import Batch, Data, Draws, UsageError
from twinstep.caching import (
    IndexBuilder,
    IndexContents,
    TextsWriter,
    evenly_spaced,
    indexed,
    indexed_listing,
    on_all_cores,
)
from twinstep.datasets import check_present, stable_hash
from twinstep.files import normalised_name, walk
from twinstep.settings import DataPath, Within
from twinstep_zoo.merlot_reserve.data import media, splits
from twinstep_zoo.merlot_reserve.data.cues import as_typed
from twinstep_zoo.merlot_reserve.data.prose import Prose, open_prose
from twinstep_zoo.merlot_reserve.data.remarks import Account, Remarks
from twinstep_zoo.merlot_reserve.data.segments import Cut, Segment, cuts, extract
from twinstep_zoo.merlot_reserve.data.settings import (
    BuiltIn,
    InRoot,
    Problems,
    VideoDataset,
    facts_of,
)
from twinstep_zoo.merlot_reserve.data.siblings import Folder, Video, is_video
from twinstep_zoo.merlot_reserve.data.store import LAYOUT, Shelf, Store, StoreWriter, store_folder
from twinstep_zoo.merlot_reserve.data.subtitles import Reading, Unusable, Word

_TAKE = 2**32
"""Spaces the segments' numbers: each is its take times this, plus its index in the take."""
_SAMPLED_SEGMENTS, _SAMPLED_PROSE = 500_000, 2**25


@dataclass(frozen=True)
class Segments:
    """Holds one split's segments. A take is one way to cut one video into consecutive segments."""

    store: Store
    takes: np.ndarray
    """Has a row for each take: its first segment, its number of segments, and its video."""
    prose: Prose | None

    def __len__(self) -> int:
        return int(self.takes[:, 1].sum())

    def rows(self, indices: np.ndarray) -> np.ndarray:
        ends = np.cumsum(self.takes[:, 1])
        take = np.searchsorted(ends, indices, "right")
        return np.asarray(self.takes[take, :2].sum(-1) + indices - ends[take])

    def read(self, indices: np.ndarray, draws: Draws) -> Batch:
        segments = [self.store[row] for row in self.rows(indices)]
        return {
            "spectrogram": np.stack([each.spectrogram for each in segments]).astype(np.float32),
            "speed": np.array([each.speed for each in segments], np.int32),
        }

    def metadata(self, take: int) -> dict[str, str]:
        return dict(json.loads(self.store.index.texts("metadata")[self.takes[take, 2]]))

    def texts(self) -> Iterator[str]:
        """Yields an even sample of the subtitles, metadata and prose, to train a tokenizer on."""
        for row in self.rows(np.array(evenly_spaced(len(self), _SAMPLED_SEGMENTS))):
            yield " ".join(word.text for word in self.store[row].words)
        for take in evenly_spaced(len(self.takes), _SAMPLED_SEGMENTS // 16):
            yield from (f"{name}: {text}" for name, text in self.metadata(take).items())
        yield from self.prose.sample(_SAMPLED_PROSE) if self.prose else ()


class _Named(NamedTuple):
    name: str
    video: Video

    def __str__(self) -> str:
        return self.name


def _read(video: Video, reading: Reading, remarks: Remarks) -> tuple[list[Word], dict[str, str]]:
    if not media.has_sound_track(video.path):
        raise Unusable("has no sound")
    words, metadata = video.words(reading, remarks), video.metadata(remarks)
    return words, metadata if reading.format_1 else {k: as_typed(v) for k, v in metadata.items()}


def _plain_problem(reading: Reading, each: _Named) -> str | None:
    try:
        _read(each.video, reading, Remarks())
    except Unusable as error:
        return str(error)
    return None


@dataclass(frozen=True, kw_only=True)
class _Subtitled(VideoDataset):
    include: tuple[str, ...] = ("*",)
    """Lists patterns for the paths of the videos to use, relative to the root."""
    max_speed: Annotated[int, Within(1, 8)] = 3
    """Limits how many times longer than usual a segment may be where little is said."""
    takes: Annotated[int, Within(1, 64)] = 1
    """Sets how often each video is cut, each time from another start. More helps small datasets."""
    prose: DataPath | None = None
    """Names unrelated text for the stream `random_text`: a .txt file, or a folder of them."""

    def check(self) -> None:
        super().check()
        if self.prose:
            check_present("prose", self.prose)

    def open(self) -> Data:
        self.check()
        proses = open_prose(self.prose, self.cache, self.encoding) if self.prose else (None, None)
        shaping = LAYOUT, self._cutting, self.reading, self.language, self.include
        index = indexed(
            self.cache,
            self.folder,
            self._build,
            *shaping,
            self.skip_damaged,
            task="Preparing",
            splits=True,
        )
        Problems(True, index.notes["left_out"]).warn(self.folder)
        Account(index.notes["account"]).report(self.folder)
        texts, marks, takes = index.texts("names"), index.texts("marks"), index.columns["takes"]
        names = [texts[number] for number in range(len(texts))]
        assigned = splits.assign(self, {name: json.loads(marks[n]) for n, name in enumerate(names)})
        split_of = np.array([assigned[name] or "" for name in names])[takes.array[:, 2]]
        store = Store(store_folder(self.cache), index)
        train, val, test = (
            Segments(store, takes.array[split_of == split], proses[split != "train"])
            for split in ("train", "val", "test")
        )
        content = index.digest, splits.identity(assigned), proses[0] and proses[0].digest
        return Data(
            train,
            val or None,
            f"{stable_hash(*map(ascii, content)):016x}",
            facts_of(self.format) | {"prose": bool(self.prose)},
            further={"test": lambda: test} if test else {},
            val_is_test=self.holds_out_test,
        )

    @property
    def _cutting(self) -> tuple[object, ...]:
        return self.segment_seconds, self.frame_size, self.max_speed, self.takes

    def _build(self, builder: IndexBuilder) -> IndexContents:
        account, problems = Account(), Problems(self.skip_damaged)
        videos, writer = list(self._find(builder, account)), StoreWriter(builder, self.cache)
        prepare = functools.partial(self._prepare, writer.shelf, self.reading)
        names, notes, marks = TextsWriter(), TextsWriter(), TextsWriter()
        takes: list[tuple[int, int, int]] = []
        results = builder.parts(videos, prepare, lambda each: each.video.files, self._refuse_early)
        for each, result in zip(videos, results, strict=True):
            result = prepare(each) if writer.has_lost(result.get("record")) else result
            if "problem" in result:
                problems.found[each.name] = result["problem"]
                continue
            row, numbers = writer.add(result["record"])
            found = np.unique(np.array(numbers) // _TAKE, True, False, True)
            takes += [(row + a, n, len(names)) for a, n in zip(*found[1:], strict=True)]
            names.append(each.name)
            notes.append(json.dumps(result["metadata"]))
            marks.append(json.dumps(result["marks"]))
            account.add(result["remarks"], each.name[: each.name.rfind("/") + 1])
            builder.digest(each.name, each.video.path.stat().st_size, result["metadata"])
        problems.refuse(self.folder)
        if not takes:
            problems.warn(self.folder)
            account.report(self.folder)
            raise UsageError(
                f"{self.folder} holds no usable video ({', '.join(media.SUFFIXES)})"
                + ("." if self.include == ("*",) else f" among {list(self.include)}.")
            )
        columns = writer.columns() | names.columns("names") | notes.columns("metadata")
        columns |= marks.columns("marks") | {"takes": np.array(takes)}
        return columns, {"left_out": problems.found, "account": account.notes}

    def _find(self, builder: IndexBuilder, account: Account) -> Iterator[_Named]:
        suffixes = media.FORMAT_1_SUFFIXES if self.reading.format_1 else media.SUFFIXES
        for prefix, listing in walk(self.folder, functools.partial(indexed_listing, builder)):
            folder, found = Folder(self.folder / prefix, listing.files), []
            for file in filter(is_video, listing.files):
                name = normalised_name(prefix + file)
                if not any(fnmatchcase(name, each) for each in self.include):
                    account.skipped.add("video(s) that dataset.include leaves out", name)
                elif not file.lower().endswith(suffixes):
                    account.skipped.add("video(s) in formats that this run began without", name)
                else:
                    found.append(_Named(name, folder.video(file, self.language)))
            if not isinstance(self, BuiltIn):
                for what, file in folder.unused([each.video for each in found]):
                    if self.folder / prefix / file != Path(self.prose or ""):
                        account.skipped.add(what, prefix + file)
            yield from found

    def _refuse_early(self, videos: list[_Named]) -> None:
        """Reports the problems that show without decoding, before hours go into the others."""
        if not self.skip_damaged:
            found = on_all_cores(functools.partial(_plain_problem, self.reading), videos)
            named = {each.name: why for each, why in zip(videos, found, strict=True) if why}
            Problems(False, named).refuse(self.folder)

    def _prepare(self, shelf: Shelf, reading: Reading, each: _Named) -> dict[str, Any]:
        (name, video), remarks = each, Remarks()
        try:
            words, metadata = _read(video, reading, remarks)
            cut = functools.partial(self._cut, name, video, words)
            record, marks = shelf.put(video, cut, reading, self._cutting, name), video.marks()
        except Unusable as error:
            return {"problem": str(error)}
        remarks.skipped += record["skipped"]
        return {"record": record, "metadata": metadata, "marks": marks, "remarks": vars(remarks)}

    def _cut(
        self, name: str, video: Video, words: list[Word], remarks: Remarks
    ) -> Iterator[tuple[int, Segment]]:
        survey = media.survey(video.path)
        remarks.skipped += [
            ("word(s) that are timed after their video's end", f"{video.path.name} {word.text}")
            for word in words
            if word.start > survey.seconds
        ]
        if not survey.peak:
            raise Unusable("has no sound: its track is silent")
        wanted: dict[int, Cut] = {}
        for take in range(self.takes):
            rng = np.random.default_rng(stable_hash("cuts", ascii(name), take))
            found = cuts(words, survey.seconds, self.segment_seconds, self.max_speed, rng)
            wanted |= {take * _TAKE + place: cut for place, cut in enumerate(found)}
        if not wanted:
            raise Unusable(
                f"is too short: it lasts {survey.seconds:.1f} s, its first word is at "
                f"{words[0].start:.1f} s, and a segment needs {self.segment_seconds + 1:g} s"
            )
        numbers = list(wanted)
        for place, each in extract(video.path, [*wanted.values()], words, survey.peak, self.format):
            yield numbers[place], each


@dataclass(frozen=True, kw_only=True)
class Videos(_Subtitled, InRoot):
    """Reads video files, each with a `.vtt` or `.srt` file of the same name."""


@dataclass(frozen=True, kw_only=True)
class Slideshow(_Subtitled, BuiltIn):
    """Reads the built-in synthetic videos: Twemoji pictures whose names are spoken by espeak-ng."""
