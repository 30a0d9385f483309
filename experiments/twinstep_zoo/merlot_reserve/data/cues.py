"""Parses the cues of WebVTT and SRT files, as programs write them and as people edit them.

They are parsed here because the libraries silently lose words: FFmpeg stops at the first stray
line, and pysubs2 takes a line with two word times for a new cue.
"""

import html
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

_TIME = r"(?:\d+:)?\d{1,2}:\d{1,2}(?:[.,]\d+)?"
WORD_TIME = re.compile(rf"<({_TIME})>")
_TIMING = re.compile(rf"\s*({_TIME})\s*-->\s*({_TIME})(?:\s.*)?")
_LOOKS_TIMED = re.compile(rf"\d:\d.*-->|-->.*\d:\d|^\s*{_TIME}\W*>\s*{_TIME}")

# Translators put spaces into times, and word processors change the arrow's dashes.
_ARROW = r"(?:(?:[-‐–—] ?){1,3}(?:>|&gt;)|=+>|→)"
_FULL_TIME = r"\d+(?: ?[:.] ?\d{1,2}){2} ?[.,:] ?\d{3}"
_TYPED_TIME = rf"-?(?:{_FULL_TIME}(?!\d)|\d+(?: ?: ?\d{{1,2}}){{1,2}}(?: ?[.,] ?\d+)?)"
_TYPED_TIMINGS = (
    re.compile(rf"(?:\d+\s+)?\[?({_TYPED_TIME})\s*{_ARROW}\s*({_TYPED_TIME})\]?(\s.*)?"),
    re.compile(rf"({_FULL_TIME})[\s,–—>-]+({_FULL_TIME})(\s.*)?"),
)
_MEANT_AS_TIMING = re.compile(
    rf"(?:\d+\s+)?\W*(?:\w{{1,3}}:\S+:\S+|\d\S*:\S+)?\s*{_ARROW}\s*(?:\S*\d:\S*|$)"
    rf"|-?{_FULL_TIME}\s*(?:{_ARROW}|$)|[\W\dO]*-->.*\d:\d|[\W\dO]*\d:\d[\W\dO]*-->\s*\S*$"
)
_SETTING = re.compile(r"(?i)\b(align|line|position|size|vertical|region|[xy][12]|[adlst]):\S+")

_BREAK = re.compile(r"<br\s*/?>|\\[Nnh]", re.IGNORECASE)
_STYLING = re.compile(r"<rt>.*?</rt>|</?[a-zA-Z][^<>]*>|\{\\[^{}]*\}|[\u200e\u200f\ufeff]")
_RARER_STYLING = re.compile(
    r"(?i)&lt;/?(?:[ibu]|font\b.*?)&gt;|< ?/? ?[ibu] ?>|\{/?[ibu]\}|\{[a-z]:[^{}]*\}|&lrm;|&rlm;"
    r"|[\x00\x1a\u200b\u202a-\u202e]"
)
_NOT_A_CUE = re.compile(r"(NOTE|STYLE|REGION)(\s|$)")
_TYPED = str.maketrans("\u2018\u2019\u201c\u201d\u00a0\u202f", "''\"\"  ")
_HEADER = re.compile(r"(?m)^\ufeff?WEBVTT\b.*(\n.+)*")


class Cue(NamedTuple):
    start: float
    end: float
    lines: list[str]

    @property
    def words(self) -> list[str]:
        return [word for line in self.lines for word in said(line)]


class OddCue(NamedTuple):
    line: int
    fault: str


class _Timing(NamedTuple):
    start: float
    end: float
    text: str = ""
    """Holds what was typed after the times, on the same line."""


def as_typed(text: str) -> str:
    """Undoes a word processor's quotation marks and spaces, which would make other tokens."""
    return text.translate(_TYPED)


def said(line: str) -> list[str]:
    return html.unescape(WORD_TIME.sub("", line)).split()


def seconds(time: str) -> float:
    parts = reversed(time.replace(",", ".").split(":"))
    return sum(float(part) * 60**place for place, part in enumerate(parts))


def parse(lines: list[str], format_1: bool = False) -> Iterator[Cue | OddCue]:
    """Yields the cues in the file's order. Runs of format 1 know only well-formed times."""
    timing_in = _exact_timing if format_1 else _typed_timing
    timings = [(number, found) for number, line in enumerate(lines) if (found := timing_in(line))]
    ends = [number for number, _ in timings[1:]] + [len(lines)]
    for (number, timing), following in zip(timings, ends, strict=False):
        if isinstance(timing, str):
            yield OddCue(number + 1, timing)
        elif timing.end < timing.start:
            yield OddCue(number + 1, "end before they start")
        elif timing.end < 0:
            yield OddCue(number + 1, "end before the video starts")
        else:
            body = [timing.text] * bool(timing.text) + lines[number + 1 : following]
            text = "\n".join(_without_identifier(body) if following < len(lines) else body)
            if not format_1:  # Files that were joined repeat their header.
                text = _RARER_STYLING.sub("", _HEADER.sub("", as_typed(text)))
            yield Cue(max(0.0, timing.start), timing.end, list(_text_in(text)))


def _exact_timing(line: str) -> _Timing | str | None:
    if found := _TIMING.fullmatch(line):
        return _Timing(seconds(found[1]), seconds(found[2]))
    return "have times that cannot be read" if _LOOKS_TIMED.search(line) else None


def _typed_timing(line: str) -> _Timing | str | None:
    """Returns the times on a line, or what is wrong with them, or None for any other line."""
    plain = unicodedata.normalize("NFKC", re.sub(r"[\ufeff\u200b\u200e\u200f]", "", line)).strip()
    if not re.search(r"\d", plain):
        return None
    for pattern in _TYPED_TIMINGS:
        if found := pattern.fullmatch(plain):
            text = _SETTING.sub("", found[3] or "").strip()
            return _Timing(_typed_seconds(found[1]), _typed_seconds(found[2]), text)
    return "have times that cannot be read" if _MEANT_AS_TIMING.match(plain) else None


def _typed_seconds(time: str) -> float:
    if time.startswith("-"):
        return -_typed_seconds(time[1:])
    time = time.replace(" ", "")
    if re.fullmatch(_FULL_TIME, time):
        return seconds("{}:{}:{}.{}".format(*re.findall(r"\d+", time)))
    # A program that rounds only the milliseconds writes 1.9996 s as 01,1000.
    return seconds(time[:-5]) + 1 if time.endswith(",1000") else seconds(time)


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


def _text_in(text: str) -> Iterator[str]:
    """Yields a cue's lines of text, without styling and without the comment blocks after it."""
    for number, block in enumerate(re.split(r"\n\s*\n", text)):
        if not (number and _NOT_A_CUE.match(block)):
            lines = _STYLING.sub("", _BREAK.sub(" ", block)).split("\n")
            yield from (line for line in lines if said(line))
