"""Tells a cue's text from the other lines that stand between two timings."""

import re

NOT_A_CUE = re.compile(r"(NOTE|STYLE|REGION)(\s|$)")
_HEADER = re.compile(r"\ufeff?WEBVTT\b")


def without_identifier(body: list[str]) -> list[str]:
    """Drops the next cue's identifier from the end of this cue's lines.

    An identifier has a blank line before it and none after it. A number needs to meet only one of
    these two conditions.
    """
    filled = _filled(body)
    if not filled or not (last := filled[-1]):
        return body
    apart, adjoining = not body[last - 1].strip(), last == len(body) - 1
    is_number = len(filled) > 1 and body[last].strip().isdecimal()
    return body[:last] if apart + adjoining + is_number >= 2 else body


def split_off_identifier(body: list[str], own: str) -> tuple[list[str], str]:
    """Returns a cue's lines and the next cue's identifier. `own` is this cue's identifier.

    A cue's only line is its text, unless this cue has an identifier of the same sort.
    """
    kept = without_identifier(body)
    found = "".join(body[len(kept) :]).strip()
    if not _filled(kept) and not (own and own.isdecimal() == found.isdecimal()):
        return body, ""
    return kept, found


def split_preamble(lines: list[str]) -> tuple[list[int], str]:
    """Returns where cues without times start before the first timing, and its identifier."""
    kept = without_identifier(["", *(line.lstrip("\ufeff") for line in lines)])[1:]
    found = "".join(lines[len(kept) :]).strip().lstrip("\ufeff")
    starts = [n for n in _filled(kept)[:-1] if kept[n].strip().isdecimal()]
    return starts, "" if _HEADER.match(found) else found


def untimed(body: list[str], own: str, following: str) -> list[int]:
    """Returns where cues that lack their timing start, among the lines of the cue before them.

    In a numbered file they start with a number, so a stray blank line does not end a cue. Elsewhere
    it does, as WebVTT demands.
    """
    filled = _filled(body)
    blocks = [n for n in filled[1:] if not body[n - 1].strip()]
    if not own.isdecimal():
        others = (n for n in blocks if not (NOT_A_CUE.match(body[n]) or _HEADER.match(body[n])))
        is_spaced = filled[:1] != [0]
        return [] if is_spaced else list(others)[:1]
    starts: list[int] = []
    for n in filled[:-1]:
        if (line := body[n].strip()).isdecimal() and line != following:
            is_next = float(line) == float(own) + len(starts) + 1
            is_missed = following.isdecimal() and float(line) < float(following)
            if (is_next and is_missed) or (n in blocks and (is_next or body[n + 1].strip())):
                starts.append(n)
    return starts


def _filled(lines: list[str]) -> list[int]:
    return [number for number, line in enumerate(lines) if line.strip()]
