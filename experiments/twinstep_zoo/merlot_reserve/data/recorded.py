"""Decodes the original's pretraining records, each of which holds consecutive segments."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from twinstep import Batch, Draws
from twinstep_zoo.merlot_reserve.data.record import Record
from twinstep_zoo.merlot_reserve.data.segments import Moment, Token
from twinstep_zoo.merlot_reserve.data.settings import PUBLISHED
from twinstep_zoo.merlot_reserve.data.siblings import METADATA
from twinstep_zoo.merlot_reserve.data.spectrogram import BANDS, frames_in
from twinstep_zoo.merlot_reserve.data.tfrecords import RecordFiles
from twinstep_zoo.merlot_reserve.tokens import LTOVPOOL, MASK

_FRAMES = frames_in(PUBLISHED.seconds)
_SOURCE_INDEX = "video_src_idx", "video_src_index"
"""Lists the name that the original writes, and the one that it reads."""


@dataclass(frozen=True)
class Recording:
    """Gives the parts of one record. Each of its methods may raise `DamagedRecord`."""

    record: Record
    vocab_size: int = 2**31

    def __len__(self) -> int:
        """Returns the number of segments, which is at least one."""
        self.record.binary(_name(0, "image/encoded"))
        return next(n for n in itertools.count() if _name(n, "image/encoded") not in self.record)

    def moment(self, segment: int) -> Moment:
        record = self.record
        ids = self._tokens(segment, "tok_ids")
        starts, ends = (record.floats(_name(segment, f"tok_{e}_times")) for e in ("start", "end"))
        if not len(ids) == len(starts) == len(ends):
            raise record.damaged(
                f"has {len(ids)} token(s) in {_name(segment, 'tok_ids')}, but {len(starts)} "
                f"start(s) and {len(ends)} end(s)"
            )
        if (speed := record.integer(name := _name(segment, "playback_speed"))) < 1:
            raise record.damaged(f"has {speed} in {name}, which must be at least 1")
        tokens = list(map(Token, ids, ((starts + ends) / 2).tolist()))
        frame = record.picture(_name(segment, "image/encoded"))
        return Moment(frame, self._spectrogram(segment), speed, tokens)

    def videos(self) -> np.ndarray:
        """Returns each segment's video, counted from 0."""
        found = []
        for segment in range(len(self)):
            names = [_name(segment, each) for each in _SOURCE_INDEX]
            name = next((each for each in names if each in self.record), names[0])
            found.append(self.record.integer(name))
        return (np.diff(found, prepend=found[0]) != 0).cumsum().astype(np.int32)

    def metadata(self, segment: int) -> dict[str, list[int]]:
        """Returns the title, description and tags of a segment's video, which may be empty."""
        videos = self.videos()
        first = int(np.searchsorted(videos, videos[segment]))
        return {
            name: self._tokens(first, name) if _name(first, name) in self.record else []
            for name in METADATA
        }

    @property
    def has_prose(self) -> bool:
        return bool(self.record.get(_name(0, "random_text")))

    def prose(self) -> list[int]:
        if not self.has_prose:
            raise self.record.damaged(f"has no tokens in {_name(0, 'random_text')}")
        return self._tokens(0, "random_text")

    def _spectrogram(self, segment: int) -> np.ndarray:
        record = self.record
        levels = np.asarray(record.picture(name := _name(segment, "spectrogram/encoded"), "L"))
        if levels.shape != (BANDS, _FRAMES):
            raise record.damaged(
                f"has {levels.shape[0]} rows and {levels.shape[1]} columns in {name}, in the place "
                f"of {BANDS} and {_FRAMES}"
            )
        if (magic := record.number(name := _name(segment, "spectrogram/magic_number"))) <= 0:
            raise record.damaged(f"has {magic:g} in {name}, which must be above 0")
        return levels.T.astype(np.float32) / np.float32(magic)

    def _tokens(self, segment: int, feature: str) -> list[int]:
        ids = self.record.tokens(name := _name(segment, feature), self.vocab_size)
        # The model would take one of these for a hidden span, a clip or a frame.
        if len(markers := ids[(ids >= MASK) & (ids <= LTOVPOOL)]):
            raise self.record.damaged(f"has the special token {markers[0]} in {name}")
        return list(ids.tolist())


@dataclass(frozen=True)
class Recordings:
    """Holds one split's records. Of a stream it has only a few, and is handed the others."""

    records: RecordFiles | Sequence[Record]
    segments: int
    """Counts the segments of the dataset's first record."""
    skip_damaged: bool

    def __len__(self) -> int:
        return len(self.records)

    def at(self, indices: np.ndarray) -> list[Record]:
        """Returns the records at some rows, or those that a stream gives in the place of rows."""
        return [each if isinstance(each, Record) else self.records[each] for each in indices]

    def read(self, indices: np.ndarray, draws: Draws) -> Batch:
        recordings = [Recording(each) for each in self.at(indices)]
        moments = [[each.moment(n) for n in range(self.segments)] for each in recordings]
        return {
            "spectrogram": np.array([[m.spectrogram for m in each] for each in moments]),
            "speed": np.array([[m.speed for m in each] for each in moments], np.int32),
        }


def _name(segment: int, feature: str) -> str:
    return f"c{segment:02}/{feature}"
