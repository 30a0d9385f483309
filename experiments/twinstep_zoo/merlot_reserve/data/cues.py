"""Parses the cues of WebVTT and SRT files, as programs write them and as people edit them.

They are parsed here because the libraries silently lose words: FFmpeg stops at the first stray
line, and pysubs2 takes a line with two word times for a new cue.
"""

import html
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from twinstep_zoo.merlot_reserve.data import blocks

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
    re.compile(rf"(\d+[.,]\d{{3}})\s*{_ARROW}\s*(\d+[.,]\d{{3}})(\s.*)?"),
)
_MEANT_AS_TIMING = re.compile(
    rf"(?:\d+\s+)?\W*(?:\w{{1,3}}:\S+:\S+|\d\S*:\S+)?\s*{_ARROW}\s*(?:\S*\d:\S*|$)"
    rf"|-?{_FULL_TIME}\s*(?:{_ARROW}|$)|[\W\dO]*-->.*\d:\d|[\W\dO]*\d:\d[\W\dO]*-->\s*\S*$"
    r"|\d\S*\s*-->\s*\d\S*$"
)
_SETTING = re.compile(r"(?i)\b(align|line|position|size|vertical|region|[xy][12]|[adlst]):\S+")

_BREAK = re.compile(r"<br\s*/?>|\\[Nnh]", re.IGNORECASE)
_MARKUP = r"<rt>.*?</rt>|\{\\[^{}]*\}|[\u200e\u200f\ufeff]"
_FORMAT_1_STYLING = re.compile(rf"{_MARKUP}|</?[a-zA-Z][^<>]*>")
_STYLING = re.compile(
    rf"(?i){_MARKUP}|</[a-z][\w.:-]*\s*>|<(?:v|lang|font)(?:[.\s][^<>]*)?>"
    r"|<(?:[abcipsu]|ruby|r[bpt]|span|div|em|strong|strike|su[bp]|big|small)(?:\.[^\s<>]*)?"
    r"(?:\s+[\w:-]+=[^<>]*)?\s*/?>"
)
_RARER_STYLING = re.compile(
    r"(?i)&lt;/?(?:[ibu]|font\b.*?)&gt;|< ?/? ?[ibu] ?>|\{/?[ibu]\}|\{[a-z]:[^{}]*\}|&lrm;|&rlm;"
    r"|\x1b\[[\d;]*m|[\x00\x1a\u200b\u202a-\u202e]"
    r"|\{[^{}]*\\p[1-9][^{}]*\}[^{}]*"  # What follows \p1 is a drawing's path.
)
_TYPED = str.maketrans("\u2018\u2019\u201c\u201d\u00a0\u202f", "''\"\"  ")
_HEADER = re.compile(r"(?m)^\ufeff?WEBVTT\b.*(\n.+)*")
_UNREADABLE, _UNTIMED = "have times that cannot be read", "have no times"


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
    timings = [
        (number, found)
        for number, line in enumerate(lines)
        if (found := timing_in(line) or (not format_1 and _misplaced_arrow(lines, number)))
    ]
    ends = [number for number, _ in timings[1:]] + [len(lines)]
    identifier = ""
    if timings and not format_1:
        untimed, identifier = blocks.split_preamble(lines[: timings[0][0]])
        yield from (OddCue(n + 1, _UNTIMED) for n in untimed)
    for (number, timing), following in zip(timings, ends, strict=False):
        beside = [timing.text] if isinstance(timing, _Timing) and timing.text else []
        body, own, untimed = beside + lines[number + 1 : following], identifier, []
        if format_1:
            body = blocks.without_identifier(body) if following < len(lines) else body
        else:
            is_last = following == len(lines)
            body, identifier = (body, "") if is_last else blocks.split_off_identifier(body, own)
            untimed = blocks.untimed(body, own, identifier)
        yield _cue(number + 1, timing, body[: min(untimed, default=None)], format_1)
        yield from (OddCue(number + 2 + n - len(beside), _UNTIMED) for n in untimed)


def _cue(line: int, timing: _Timing | str, body: list[str], format_1: bool) -> Cue | OddCue:
    if isinstance(timing, str):
        return OddCue(line, timing)
    if timing.end < timing.start:
        return OddCue(line, "end before they start")
    if timing.end < 0:
        return OddCue(line, "end before the video starts")
    text = "\n".join(body)
    if not format_1:  # Files that were joined repeat their header.
        text = _RARER_STYLING.sub("", _HEADER.sub("", as_typed(text)))
    styling = _FORMAT_1_STYLING if format_1 else _STYLING
    return Cue(max(0.0, timing.start), timing.end, list(_text_in(text, styling)))


def _misplaced_arrow(lines: list[str], number: int) -> str | None:
    """Finds fault with an arrow that opens a block, as only a timing does. Text may hold one."""
    if "-->" not in lines[number] or blocks.NOT_A_CUE.match(lines[number]):
        return None
    before = ["", "", *(line.strip() for line in lines[max(0, number - 2) : number])]
    if before[-1].isdecimal():
        return None if before[-2] else _UNREADABLE
    return None if before[-1] or _typed_timing(before[-2]) else _UNREADABLE


def _exact_timing(line: str) -> _Timing | str | None:
    if found := _TIMING.fullmatch(line):
        return _Timing(seconds(found[1]), seconds(found[2]))
    return _UNREADABLE if _LOOKS_TIMED.search(line) else None


def _typed_timing(line: str) -> _Timing | str | None:
    """Returns the times on a line, or what is wrong with them, or None for any other line."""
    plain = unicodedata.normalize("NFKC", re.sub(r"[\ufeff\u200b\u200e\u200f]", "", line)).strip()
    if not re.search(r"\d", plain):
        return None
    for pattern in _TYPED_TIMINGS:
        if found := pattern.fullmatch(plain):
            text = _SETTING.sub("", found[3] or "").strip()
            return _Timing(_typed_seconds(found[1]), _typed_seconds(found[2]), text)
    return _UNREADABLE if _MEANT_AS_TIMING.match(plain) else None


def _typed_seconds(time: str) -> float:
    if time.startswith("-"):
        return -_typed_seconds(time[1:])
    time = time.replace(" ", "")
    if re.fullmatch(_FULL_TIME, time):
        return seconds("{}:{}:{}.{}".format(*re.findall(r"\d+", time)))
    # A program that rounds only the milliseconds writes 1.9996 s as 01,1000.
    return seconds(time[:-5]) + 1 if time.endswith(",1000") else seconds(time)


def _text_in(text: str, styling: re.Pattern[str]) -> Iterator[str]:
    """Yields a cue's lines of text, without styling and without the comment blocks after it."""
    for number, block in enumerate(re.split(r"\n\s*\n", text)):
        if not (number and blocks.NOT_A_CUE.match(block)):
            lines = styling.sub("", _BREAK.sub(" ", block)).split("\n")
            yield from (line for line in lines if said(line))
