"""Reads timed words from WebVTT and SRT files."""

import html
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from twinstep_zoo.merlot_reserve.data import rolling, speech
from twinstep_zoo.merlot_reserve.data.cues import WORD_TIME, Cue, OddCue, parse, seconds
from twinstep_zoo.merlot_reserve.data.remarks import Remarks

SUFFIXES = (".vtt", ".srt")
MOST_BYTES = 2**26
_NOT_SPEECH = "speaker name(s) and description(s) of sounds, which are not said"
_SHOWN_AGAIN = "repeat(s) of words that the cue before shows"
_INTERJECTED = "time(s) of cues inside a longer cue, whose words are put after it"


class Unusable(Exception):
    """Says what is wrong with a video, as the rest of a sentence that starts with its name."""


class Word(NamedTuple):
    start: float
    end: float
    text: str

    @property
    def middle(self) -> float:
        return (self.start + self.end) / 2


@dataclass(frozen=True)
class Reading:
    """Says how subtitles are read."""

    encoding: str | None = None
    format_1: bool = False
    """Gives the words that a run of format 1 began with, interleaved ones included."""


def read_words(
    path: Path, reading: Reading | None = None, remarks: Remarks | None = None
) -> list[Word]:
    """Returns a subtitle file's words in the order in which they are said.

    What is left out is added to `remarks`, and without them is reported at once.
    """
    reading, noted = reading or Reading(), remarks or Remarks()

    def count(what: str) -> Callable[[str], None]:
        return lambda text: noted.skipped.append((what, f"{path.name} {text[:40]}"))

    cues = sorted(_sound_cues(path, reading, noted), key=lambda cue: cue.start)
    if reading.format_1:
        cues = rolling.without_repeats(cues, format_1=True)
    else:
        cues = [cue for cue in cues if cue.lines]
        cues = rolling.without_repeats(cues, dropped=count(_SHOWN_AGAIN))
        cues = speech.only_speech(cues, count(_NOT_SPEECH))
        cues = list(speech.in_turn(list(speech.after_interrupted(cues, count(_INTERJECTED)))))
    if not (words := [word for cue in cues for word in _words(cue)]):
        raise Unusable(f"has subtitles without a word: {path.name}")
    if not remarks:
        noted.report(path.parent)
    return sorted(words, key=lambda word: word.middle)


def _sound_cues(path: Path, reading: Reading, remarks: Remarks) -> list[Cue]:
    found = list(parse(_lines(path, reading.encoding, remarks), reading.format_1))
    odd = [each for each in found if isinstance(each, OddCue)]
    if odd and (reading.format_1 or 2 * len(odd) > len(found)):
        raise Unusable(
            f"has {len(odd)} of {len(found)} cues that {odd[0].fault}: {path.name}, line "
            f"{odd[0].line}"
        )
    remarks.skipped += [(f"cue(s) that {fault}", f"{path.name} line {n}") for n, fault in odd]
    return [each for each in found if isinstance(each, Cue)]


def _lines(path: Path, encoding: str | None, remarks: Remarks) -> list[str]:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise Unusable(f"has subtitles of more than {MOST_BYTES >> 20} MiB: {path.name}")
        text = path.read_bytes().decode(remarks.encoding(path, encoding))
    except OSError as error:
        raise Unusable(f"has subtitles that cannot be read: {path.name}: {error}") from None
    except UnicodeError as error:
        raise Unusable(f"has subtitles that need dataset.encoding: {path.name}: {error}") from None
    return re.split(r"\r*\n|\r", unicodedata.normalize("NFC", text))


def _words(cue: Cue) -> Iterator[Word]:
    """Yields a cue's words. Between two known times, they share the time by their lengths."""
    pieces = WORD_TIME.split(" ".join(cue.lines))
    times = [cue.start, *(min(max(seconds(t), cue.start), cue.end) for t in pieces[1::2]), cue.end]
    text = ""
    edges: list[tuple[float, float]] = []
    for piece, (start, end) in zip(pieces[::2], itertools.pairwise(times), strict=True):
        piece = re.sub(r"\s+", " ", html.unescape(piece))
        first, letters = len(piece) - len(piece.lstrip()), max(1, len(piece.strip()))
        shares = (min(max((n - first) / letters, 0), 1) for n in range(len(piece) + 1))
        edges += itertools.pairwise(start + share * (end - start) for share in shares)
        text += piece
    for found in re.finditer(r"\S+", text):
        yield Word(edges[found.start()][0], edges[found.end() - 1][1], found[0])
