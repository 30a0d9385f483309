"""Tells what is said, and when, from what cues show and how long they stay on screen."""

import itertools
import re
from collections.abc import Callable, Iterator

from twinstep_zoo.merlot_reserve.data.cues import WORD_TIME, Cue, said, seconds

_TURN = re.compile(r"^\s*(?:(?:>|&gt;){2,}|[-‐–—](?![-\d]))\s*|(?<=\s)(?:>|&gt;){2,}|[♪♫♬]")
_NAME = re.compile(r"\s*((?:[^\W\d_][\w.'’-]*)(?: [\w.'’#-]+){0,3}):(?:\s+|$)")
_NUMBERED = re.compile(r"(?i)(speaker|spk)[ _-]?(\d+|[a-z])")
_DESCRIPTION = re.compile(
    r"\[[^\[\]<]*\]:?|^\s*\([^()<]*\):?|\([^()<a-z]*[A-Z]{3}[^()<a-z]*\):?|<[a-zA-Z][\w-]+/?>"
)
FASTEST = 40
"""Sets how many characters a second can hold. A cue is never squeezed into less time."""
_SLOWEST = 2
"""Sets the characters a second below which a cue is on screen for longer than it is said."""


def only_speech(cues: list[Cue], dropped: Callable[[str], object]) -> list[Cue]:
    """Removes the marks of a change of speaker, speakers' names, and descriptions of sounds."""
    cues = [cue._replace(lines=[_TURN.sub("", line) for line in cue.lines]) for cue in cues]
    # A meeting's transcript has a name on most cues. Elsewhere, "Remember:" is said.
    named = sum(bool(cue.lines and _NAME.match(cue.lines[0])) for cue in cues)
    names_all = named >= max(2, len(cues) / 2)

    def drop(found: re.Match[str]) -> str:
        dropped(" ".join(found[0].split()))
        return " " + "\n" * found[0].count("\n")

    def spoken(line: str) -> str:
        if found := _NAME.match(line):
            name, rest = found[1], line[found.end() :]
            if names_all or _NUMBERED.fullmatch(name) or (name.isupper() and not rest.isupper()):
                drop(found)
                return rest
        return line

    def lines_of(cue: Cue) -> list[str]:
        lines = _DESCRIPTION.sub(drop, "\n".join(cue.lines)).split("\n")
        found = (spoken(_DESCRIPTION.sub(drop, line)) for line in lines)
        return [line for line in found if said(line)]

    return [cue._replace(lines=lines) for cue in cues if (lines := lines_of(cue))]


def after_interrupted(cues: list[Cue], moved: Callable[[str], object]) -> Iterator[Cue]:
    """Gives each interjection the times of the cue around it, so that `in_turn` puts it after that.

    A cue only lingers, and is not interrupted, if it has too few words for its time or if the cues
    inside it fill half of that time.
    """
    number = 0
    while number < len(cues):
        yield (cue := cues[number])
        number = last = number + 1
        length = cue.end - cue.start
        if _letters(cue) < _SLOWEST * length or any(map(WORD_TIME.search, cue.lines)):
            continue
        while last < len(cues) and cues[last].end < cue.end:
            last += 1
        if 2 * sum(each.end - each.start for each in cues[number:last]) < length:
            for each in cues[number:last]:
                if each.start > cue.start:
                    moved(" ".join(each.words))
                yield cue._replace(lines=[WORD_TIME.sub("", line) for line in each.lines])
            number = last


def in_turn(cues: list[Cue]) -> Iterator[Cue]:
    """Yields sorted cues with times that do not overlap, so that their words do not interleave.

    A cue that lingers is over when the next one starts. Cues that start together, or too soon after
    each other to be said, share their time by length. The times of single words are believed.
    """
    together: list[Cue] = []
    letters, end = 0, 0.0
    for cue, following in itertools.zip_longest(cues, cues[1:]):
        together.append(cue)
        letters, end = letters + _letters(cue), max(end, cue.end)
        start, stop = together[0].start, min(end, following.start) if following else end
        word_times = [seconds(time) for line in cue.lines for time in WORD_TIME.findall(line)]
        if word_times and len(together) == 1:
            yield cue._replace(end=min(cue.end, max(stop, *word_times)))
        elif stop < end and stop - start < letters / FASTEST:
            continue
        else:
            counts = itertools.accumulate(map(_letters, together[:-1]))
            edges = [start, *(start + (stop - start) * n / letters for n in counts), stop]
            for each, span in zip(together, itertools.pairwise(edges), strict=True):
                yield Cue(*span, each.lines)
        together, letters, end = [], 0, 0.0


def _letters(cue: Cue) -> int:
    return len(" ".join(cue.words))
