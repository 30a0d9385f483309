"""Decides where a video is cut, and extracts each segment's frame, spectrogram and words."""

import bisect
import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from twinstep_zoo.merlot_reserve.data import media
from twinstep_zoo.merlot_reserve.data.spectrogram import BANDS, RATE, log_mel, samples_in
from twinstep_zoo.merlot_reserve.data.subtitles import Word

_ENOUGH_WORDS, _TOO_MANY_WORDS, _STOP_CHANCE = 8, 16, 0.1
_END_MARGIN = 1.0


class Cut(NamedTuple):
    start: float
    speed: int = 1


@dataclass(frozen=True)
class Format:
    seconds: float
    """Gives the length of a segment at speed 1."""
    frame_size: tuple[int, int]


@dataclass(frozen=True)
class Segment:
    jpeg: bytes
    spectrogram: np.ndarray
    speed: int
    words: list[Word]
    """Holds the words, with times counted from the segment's start and divided by its speed."""

    @property
    def frame(self) -> Image.Image:
        return Image.open(io.BytesIO(self.jpeg))

    def packed(self) -> bytes:
        header = json.dumps([self.speed, self.words, len(self.jpeg)]).encode()
        return header + b"\n" + self.jpeg + self.spectrogram.astype("<f2").tobytes()

    @classmethod
    def unpacked(cls, content: bytes) -> "Segment":
        header, _, rest = content.partition(b"\n")
        speed, words, size = json.loads(header)
        spectrogram = np.frombuffer(rest[size:], "<f2").reshape(-1, BANDS)
        return cls(rest[:size], spectrogram, speed, [Word(*each) for each in words])


class Token(NamedTuple):
    id: int
    middle: float


class Moment(NamedTuple):
    """Holds what is seen, heard and said in one segment."""

    frame: Image.Image
    spectrogram: np.ndarray
    speed: int
    tokens: list[Token]
    """Holds the tokens, with times counted from the segment's start and divided by its speed."""


def cuts(
    words: Sequence[Word], length: float, seconds: float, max_speed: int, rng: np.random.Generator
) -> Iterator[Cut]:
    """Yields consecutive cuts. Where little is said, they are longer and count as sped up."""
    middles, last = [word.middle for word in words], length - _END_MARGIN

    def said(start: float, speed: int) -> int:
        first, end = (
            bisect.bisect_left(middles, each) for each in (start, start + speed * seconds)
        )
        return end - first

    start = max(0.0, words[0].start - rng.uniform(0, seconds / 2))
    while start + seconds <= last:
        speed = 1
        while (
            speed < max_speed
            and said(start, speed) < _ENOUGH_WORDS
            and start + (speed + 1) * seconds <= last
            and said(start, speed + 1) < _TOO_MANY_WORDS
            and rng.random() >= _STOP_CHANCE
        ):
            speed += 1
        yield Cut(start, speed)
        start += speed * seconds


def extract(
    path: Path, wanted: Sequence[Cut], words: Sequence[Word], peak: float, form: Format
) -> Iterator[tuple[int, Segment]]:
    """Yields each cut's index in `wanted` with its segment, in time order. Cuts may overlap."""
    samples = samples_in(form.seconds)
    halfway = [cut.start + cut.speed * form.seconds / 2 for cut in wanted]
    order = sorted(range(len(wanted)), key=halfway.__getitem__)
    # Cuts are sorted by their middles, where their frames are. Reading every cut's sound at the
    # longest length keeps the starts in that order too.
    reach = samples * max((cut.speed for cut in wanted), default=1)
    firsts = [max(0, round(halfway[n] * RATE) - reach // 2 - 2) for n in order]
    sounds = media.sounds(path, ((first, first + reach + 4) for first in firsts))
    pictures = media.frames(path, (halfway[n] for n in order), form.frame_size)
    middles = [word.middle for word in words]
    for number, first, sound, picture in zip(order, firsts, sounds, pictures, strict=True):
        start, speed = wanted[number]
        waveform = sound[samples_in(start) - first :][: speed * samples] / (peak or 1)
        low, high = (bisect.bisect_left(middles, t) for t in (start, start + speed * form.seconds))
        said = [
            Word((a - start) / speed, (b - start) / speed, text) for a, b, text in words[low:high]
        ]
        picture.save(jpeg := io.BytesIO(), "JPEG", quality=90)
        yield number, Segment(jpeg.getvalue(), log_mel(waveform, speed), speed, said)
