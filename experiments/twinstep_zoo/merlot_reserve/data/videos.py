"""Implements `dataset=videos`, which cuts subtitled videos into segments once and caches them."""

import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated

import numpy as np

from twinstep import Batch, Data, Draws, UsageError
from twinstep.caching import (
    IndexBuilder,
    IndexContents,
    TextsWriter,
    evenly_spaced,
    indexed,
    indexed_listing,
)
from twinstep.datasets import check_present, stable_hash
from twinstep.files import normalised_name, walk
from twinstep.settings import DataPath, Within
from twinstep_zoo.merlot_reserve.data import media
from twinstep_zoo.merlot_reserve.data.prose import Prose, open_prose
from twinstep_zoo.merlot_reserve.data.segments import Cut, Segment, cuts, extract
from twinstep_zoo.merlot_reserve.data.settings import (
    BuiltIn,
    InRoot,
    Problems,
    VideoDataset,
    facts_of,
)
from twinstep_zoo.merlot_reserve.data.siblings import Folder, Video, is_video
from twinstep_zoo.merlot_reserve.data.store import LAYOUT, Store, StoreWriter, store_folder
from twinstep_zoo.merlot_reserve.data.subtitles import Unusable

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
        proses = open_prose(self.prose, self.cache) if self.prose else (None, None)
        shaping = LAYOUT, self._cutting, self.language, self.include, self.skip_damaged
        index = indexed(self.cache, self.folder, self._build, *shaping, task="Preparing")
        Problems(True, index.notes["left_out"]).warn(self.folder)
        texts, takes = index.texts("names"), index.columns["takes"].array
        names = [texts[number] for number in range(len(texts))]
        held_out = self.split(names)
        held = np.array([name in held_out for name in names])[takes[:, 2]]
        if held.all():
            raise UsageError(f"dataset.held_out={list(self.held_out)} leaves nothing to train on.")
        store = Store(store_folder(self.cache), index)
        train, val = (Segments(store, takes[held == n], proses[n]) for n in (0, 1))
        content = index.digest, sorted(held_out), proses[0] and proses[0].digest
        facts = facts_of(self.format) | {"prose": bool(self.prose)}
        fingerprint = f"{stable_hash(*map(ascii, content)):016x}"
        return Data(train, val or None, fingerprint, facts, val_is_test=self.holds_out_test)

    @property
    def _cutting(self) -> tuple[object, ...]:
        return self.segment_seconds, self.frame_size, self.max_speed, self.takes

    def _build(self, builder: IndexBuilder) -> IndexContents:
        videos, problems = dict(self._find(builder)), Problems(self.skip_damaged)
        builder.meter.count, builder.meter.total = 0, len(videos)
        # First report the problems that show without decoding.
        for name, video in videos.items():
            for path in video.files:
                builder.watch(path)
            with problems.noting(name):
                if not media.has_sound_track(video.path):
                    raise Unusable("has no sound")
                video.words()
                video.metadata()
        problems.refuse(self.folder)

        writer, names, notes = StoreWriter(builder, self.cache), TextsWriter(), TextsWriter()
        takes: list[tuple[int, int, int]] = []
        for name, video in videos.items():
            if name not in problems.found:
                with problems.noting(name):
                    row, numbers = writer.add(video, self._cut(name, video), self._cutting, name)
                    found = np.unique(np.array(numbers) // _TAKE, True, False, True)
                    takes += [(row + a, n, len(names)) for a, n in zip(*found[1:], strict=True)]
                    names.append(name)
                    notes.append(json.dumps(metadata := video.metadata()))
                    builder.digest(name, video.path.stat().st_size, metadata)
            builder.meter.done += 1
            builder.meter.tick()
        problems.refuse(self.folder)
        if not takes:
            problems.warn(self.folder)
            raise UsageError(
                f"{self.folder} holds no usable video ({', '.join(media.SUFFIXES)})"
                + ("." if self.include == ("*",) else f" among {list(self.include)}.")
            )
        columns = writer.columns() | names.columns("names") | notes.columns("metadata")
        return columns | {"takes": np.array(takes)}, {"left_out": problems.found}

    def _find(self, builder: IndexBuilder) -> Iterator[tuple[str, Video]]:
        for prefix, listing in walk(self.folder, functools.partial(indexed_listing, builder)):
            folder = Folder(self.folder / prefix, listing.files)
            for name in filter(is_video, listing.files):
                if any(fnmatchcase(normalised_name(prefix + name), each) for each in self.include):
                    yield normalised_name(prefix + name), folder.video(name, self.language)

    def _cut(self, name: str, video: Video) -> Iterator[tuple[int, Segment]]:
        words, survey = video.words(), media.survey(video.path)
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
