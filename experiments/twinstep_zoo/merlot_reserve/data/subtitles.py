"""Reads timed words from WebVTT and SRT files.

Cues are parsed here because the libraries silently lose words: FFmpeg stops at the first stray
line, and pysubs2 takes a line with two word times for a new cue.
"""

import html
import itertools
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from twinstep.files import encoding_of

SUFFIXES = (".vtt", ".srt")
MOST_BYTES = 2**26

_TIME = r"(?:\d+:)?\d{1,2}:\d{1,2}(?:[.,]\d+)?"
_TIMING = re.compile(rf"\s*({_TIME})\s*-->\s*({_TIME})(?:\s.*)?")
_LOOKS_TIMED = re.compile(rf"\d:\d.*-->|-->.*\d:\d|^\s*{_TIME}\W*>\s*{_TIME}")
_WORD_TIME = re.compile(rf"<({_TIME})>")
_BREAK = re.compile(r"<br\s*/?>|\\[Nnh]", re.IGNORECASE)
_STYLING = re.compile(r"<rt>.*?</rt>|</?[a-zA-Z][^<>]*>|\{\\[^{}]*\}|[\u200e\u200f\ufeff]")
_NOT_A_CUE = re.compile(r"(NOTE|STYLE|REGION)(\s|$)")
_ROLLS_WITHIN = 0.1
"""Sets the longest pause, in seconds, after which a repeated line counts as a rolling caption.

A line that comes back after a longer pause was said again.
"""


class Unusable(Exception):
    """Says what is wrong with a video, as the rest of a sentence that starts with its name."""


class Word(NamedTuple):
    start: float
    end: float
    text: str

    @property
    def middle(self) -> float:
        return (self.start + self.end) / 2


class _Cue(NamedTuple):
    start: float
    end: float
    lines: list[str]


def read_words(path: Path) -> list[Word]:
    """Returns a subtitle file's words in the order in which they are said."""
    cues = sorted(_cues(_lines(path), path.name), key=lambda cue: cue.start)
    words = [word for cue in _without_repeats(cues) for word in _words(cue)]
    if not words:
        raise Unusable(f"has subtitles without a word: {path.name}")
    return sorted(words, key=lambda word: word.middle)


def _lines(path: Path) -> list[str]:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise Unusable(f"has subtitles of more than {MOST_BYTES >> 20} MiB: {path.name}")
        with path.open("rb") as file:
            encoding = encoding_of(file)
        return re.split(
            r"\r*\n|\r", unicodedata.normalize("NFC", path.read_bytes().decode(encoding))
        )
    except (OSError, UnicodeError) as error:
        raise Unusable(f"has subtitles that cannot be read: {path.name}: {error}") from None


def _cues(lines: list[str], name: str) -> Iterator[_Cue]:
    timings = []
    for number, line in enumerate(lines):
        if found := _TIMING.fullmatch(line):
            timings.append((number, _seconds(found[1]), _seconds(found[2])))
            if timings[-1][2] < timings[-1][1]:
                raise Unusable(f"has a cue that ends before it starts: {name}, line {number + 1}")
        elif _LOOKS_TIMED.search(line):
            raise Unusable(f"has times that cannot be read: {name}, line {number + 1}: {line[:60]}")
    ends = [number for number, _, _ in timings[1:]] + [len(lines)]
    for (number, start, end), following in zip(timings, ends, strict=False):
        body = lines[number + 1 : following]
        body = _without_identifier(body) if following < len(lines) else body
        yield _Cue(start, end, list(_text_in(body)))


def _without_identifier(body: list[str]) -> list[str]:
    """Drops the next cue's identifier from the end of this cue's lines.

    An identifier has a blank line before it and none after it. A number needs to meet only one of
    these two conditions.
    """
    filled = [number for number, line in enumerate(body) if line.strip()]
    if not filled or not (last := filled[-1]):
        return body
    apart, adjoining = not body[last - 1].strip(), last == len(body) - 1
    is_number = len(filled) > 1 and body[last].strip().isdecimal()
    return body[:last] if apart + adjoining + is_number >= 2 else body


def _text_in(body: list[str]) -> Iterator[str]:
    """Yields a cue's lines of text, without styling and without the comment blocks after it."""
    for number, block in enumerate(re.split(r"\n\s*\n", "\n".join(body))):
        if not (number and _NOT_A_CUE.match(block)):
            lines = _STYLING.sub("", _BREAK.sub(" ", block)).split("\n")
            yield from (line for line in lines if _said(line))


def _seconds(time: str) -> float:
    parts = reversed(time.replace(",", ".").split(":"))
    return sum(float(part) * 60**place for place, part in enumerate(parts))


def _said(line: str) -> list[str]:
    return html.unescape(_WORD_TIME.sub("", line)).split()


def _without_repeats(cues: list[_Cue]) -> Iterator[_Cue]:
    """Drops the lines that rolling captions repeat, above the next line or with words added."""
    yield from cues[:1]
    for before, cue in itertools.pairwise(cues):
        shown = _shown_before(before, cue) if cue.start - before.end < _ROLLS_WITHIN else 0
        lines = []
        for line in cue.lines:
            if (count := len(_said(line))) > shown:
                lines.append(_without_first(line, shown))
            shown = max(0, shown - count)
        yield cue._replace(lines=lines)


def _shown_before(before: _Cue, cue: _Cue) -> int:
    """Counts how many of the cue's first words repeat the last lines of the cue before."""
    words = [word for line in cue.lines for word in _said(line)]
    for first in range(len(before.lines)):
        old = [word for line in before.lines[first:] for word in _said(line)]
        if words[: len(old)] == old:
            return len(old)
    return 0


def _without_first(line: str, words: int) -> str:
    while words:
        first, line = line.split(maxsplit=1)
        words -= len(_said(first))
    return line


def _words(cue: _Cue) -> Iterator[Word]:
    """Yields a cue's words. Between two known times, they share the time by their lengths."""
    pieces = _WORD_TIME.split(" ".join(cue.lines))
    times = [cue.start, *(min(max(_seconds(t), cue.start), cue.end) for t in pieces[1::2]), cue.end]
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
