"""Drops the words that captions show again although they are said only once."""

import itertools
from collections.abc import Callable

from twinstep_zoo.merlot_reserve.data.cues import Cue, said
from twinstep_zoo.merlot_reserve.data.speech import FASTEST

_ROLLS_WITHIN = 0.1
"""Sets the longest pause, in seconds, after which a repeated line counts as a rolling caption."""
_ROLLING_SHARE, _SLIDING_SHARE = 0.2, 0.5
"""Set the shares of cues that must repeat lines, or last words, for a whole file to do so."""
_SELDOM_SAID_TWICE = 4


def without_repeats(
    cues: list[Cue], format_1: bool = False, dropped: Callable[[str], object] | None = None
) -> list[Cue]:
    """Returns the cues, which must be sorted, each without what the one before it has shown.

    People also repeat themselves, as in "No." and "No way." So a few repeated words stay, and so
    does a whole cue that comes again, unless the file rolls. Runs of format 1 drop them all.
    """
    pairs = list(itertools.pairwise(cues))
    shown = [_repeated(*pair, rolls=True) for pair in pairs]
    if format_1:
        shown = [count * _adjoin(*pair) for count, pair in zip(shown, pairs, strict=True)]
    else:
        slid = [_words_again(*pair) * _adjoin(*pair) for pair in pairs]
        sliding = sum(n > max(1, m) for n, m in zip(slid, shown, strict=True))
        rolled = sum(n > 0 and not _said_again(*p) for n, p in zip(shown, pairs, strict=True))
        if sliding >= max(2, _SLIDING_SHARE * len(pairs)):
            shown = slid
        elif rolled < max(2, _ROLLING_SHARE * len(pairs)):
            shown = [_repeated(*pair, rolls=False) for pair in pairs]
    for cue, count in zip(cues[1:], shown, strict=True):
        if count and dropped:
            dropped(" ".join(cue.words[:count]))
    return cues[:1] + [_after(cue, count) for cue, count in zip(cues[1:], shown, strict=True)]


def _adjoin(before: Cue, cue: Cue) -> bool:
    return cue.start - before.end < _ROLLS_WITHIN


def _said_again(before: Cue, cue: Cue) -> bool:
    """Says whether a cue has the words of the one before it, and time of its own to say them."""
    has_time = cue.end - cue.start >= len(" ".join(cue.words)) / FASTEST
    return cue.words == before.words and cue.start >= before.end and has_time


def _repeated(before: Cue, cue: Cue, rolls: bool) -> int:
    if not rolls and _said_again(before, cue):
        return 0
    count = _lines_again(before, cue)
    moved_up = count in itertools.accumulate(len(said(line)) for line in cue.lines[:-1])
    if not _adjoin(before, cue):
        return count * (rolls and moved_up)
    is_copy = cue.start < before.end and cue.words == before.words
    return count * (rolls or moved_up or is_copy or count >= _SELDOM_SAID_TWICE)


def _lines_again(before: Cue, cue: Cue) -> int:
    """Counts how many of the cue's first words repeat the last lines of the cue before."""
    words = cue.words
    for first in range(len(before.lines)):
        old = [word for line in before.lines[first:] for word in said(line)]
        if words[: len(old)] == old:
            return len(old)
    return 0


def _words_again(before: Cue, cue: Cue) -> int:
    old, words = before.words, cue.words
    counts = range(min(len(old), len(words)), 0, -1)
    return next((n for n in counts if old[-n] == words[0] and old[-n:] == words[:n]), 0)


def _after(cue: Cue, shown: int) -> Cue:
    lines = []
    for line in cue.lines:
        if (count := len(said(line))) > shown:
            lines.append(_without_first(line, shown))
        shown = max(0, shown - count)
    return cue._replace(lines=lines)


def _without_first(line: str, words: int) -> str:
    while words > 0 and line:
        first, line = (*line.split(maxsplit=1), "")[:2]
        words -= len(said(first))
    return line
