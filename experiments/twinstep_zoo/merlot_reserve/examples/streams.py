"""Builds the three streams that are made from a video's tokens.

A row holds what is said during one clip.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from twinstep_zoo.merlot_reserve.data.segments import Token
from twinstep_zoo.merlot_reserve.settings import CLIPS, Pretraining
from twinstep_zoo.merlot_reserve.tokens import AUDIOSPAN, END, LTOVPOOL, MASK, MASKAUDIO, PAD, START

_NEAR_SECONDS = 0.125
_NOTHING = (PAD, -1, -1)


@dataclass
class Row:
    tokens: list[Token]
    start: float
    end: float
    video: int

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]


@dataclass
class Piece:
    """Holds consecutive tokens of a sequence, with their `audio_ptr` and `text_ptr`."""

    ids: list[int]
    clip: int = -1
    span: int = -1

    @property
    def is_sound(self) -> bool:
        return self.ids[:1] == [AUDIOSPAN]


@dataclass(frozen=True)
class Stream:
    sequences: np.ndarray
    """Holds the token, `audio_ptr` and `text_ptr` of each position, as (sequence, position, 3)."""
    spans: list[list[int]]


def laid_out(pieces: Sequence[Piece], length: int) -> np.ndarray:
    entries = [(token, piece.clip, piece.span) for piece in pieces for token in piece.ids]
    return np.array(entries + [_NOTHING] * (length - len(entries)), np.int32)


def text2audio(
    s: Pretraining, rows: Sequence[Row], hidden: Sequence[int], rng: np.random.Generator
) -> Stream:
    rows = _with_neighbours_tokens(rows, hidden, rng)
    pieces = [Piece(row.ids, number) for number, row in enumerate(rows)]
    for span, number in enumerate(hidden):
        pieces[number] = Piece([MASK, MASKAUDIO], number, span)
    return Stream(_grouped(s, pieces, rng), [rows[number].ids for number in hidden])


def audio2text(
    s: Pretraining, rows: Sequence[Row], hidden: Sequence[int], rng: np.random.Generator
) -> Stream:
    pieces = [Piece([AUDIOSPAN] * s.audio_token_length, number) for number in range(len(rows))]
    for number, stays_text in enumerate(rng.random(len(rows)) < s.neighbour_text_prob):
        if stays_text and (number - 1 in hidden or number + 1 in hidden):
            pieces[number] = Piece(rows[number].ids, number)
    for span, number in enumerate(hidden, s.hidden_clips):
        pieces[number] = Piece([MASK], number, span)
    return Stream(_grouped(s, pieces, rng), [rows[number].ids for number in hidden])


def audio_text_matching(
    s: Pretraining, rows: Sequence[Row], metadata: Sequence[list[int]], rng: np.random.Generator
) -> Stream:
    heard, contents = rng.random() < 0.5, []
    for first in range(0, len(rows), CLIPS):
        numbers = range(first, first + CLIPS)
        sound = [Piece([AUDIOSPAN] * s.audio_token_length, number) for number in numbers]
        text = Piece([token for number in numbers for token in rows[number].ids], first)
        contents.append(sound if heard else [text])
    spare = s.text_room - s.num_segments - sum(len(p.ids) for each in contents for p in each)
    for _ in range(-spare):  # Only text can be too long.
        max((each[0].ids for each in contents), key=len).pop()
    prefix = [token for field in metadata for token in (START, *field)] if spare > 0 else []
    pieces = [Piece([*prefix, END][:spare] if prefix else [])]
    for segment, content in enumerate(contents):
        pieces += [Piece([LTOVPOOL], CLIPS * segment), *content]
    return Stream(laid_out(pieces, s.seq_len)[None], [])


def _with_neighbours_tokens(
    rows: Sequence[Row], hidden: Collection[int], rng: np.random.Generator
) -> list[Row]:
    """Returns the rows, with neighbours' nearest tokens moved into the hidden ones.

    Word times are rough, so a token just outside a hidden clip could give its sound away.
    """
    rows = [Row(list(row.tokens), row.start, row.end, row.video) for row in rows]
    for only_if_empty in (True, False):
        for number in hidden:
            row = rows[number]
            for side in (-1, 1) if rng.random() < 0.5 else (1, -1):
                if number + side in hidden or not 0 <= number + side < len(rows):
                    continue
                neighbour, nearest = rows[number + side], 0 if side > 0 else -1
                if len(neighbour.tokens) < 2 or neighbour.video != row.video:
                    continue
                middle = neighbour.tokens[nearest].middle
                beyond = middle - row.end if side > 0 else row.start - middle
                if not row.tokens if only_if_empty else beyond < _NEAR_SECONDS:
                    place = len(row.tokens) if side > 0 else 0
                    row.tokens.insert(place, neighbour.tokens.pop(nearest))
    return rows


def _grouped(s: Pretraining, pieces: list[Piece], rng: np.random.Generator) -> np.ndarray:
    size = CLIPS * s.group_segments
    groups = (pieces[first : first + size] for first in range(0, len(pieces), size))
    return np.stack([laid_out(shortened(g, s.lang_seq_len, rng), s.lang_seq_len) for g in groups])


def shortened(pieces: Sequence[Piece], length: int, rng: np.random.Generator) -> list[Piece]:
    """Cuts the pieces to `length` tokens, from both ends in turn and then by random rows.

    Masks always stay, and a clip is only dropped whole.
    """
    pieces = [Piece(list(each.ids), each.clip, each.span) for each in pieces if each.ids]
    excess, lost = sum(len(each.ids) for each in pieces) - length, {0: 0, -1: 0}
    while excess > 0:
        ends = [end for end in lost if pieces[end].span < 0 and (end or not pieces[0].is_sound)]
        if ends:
            end = min(ends, key=lost.__getitem__)
            count = len(pieces[end].ids) if pieces[end].is_sound else 1
            ids = pieces[end].ids
            pieces[end].ids = ids[:-count] if end else ids[count:]
            lost[end] += count
            pieces = [each for each in pieces if each.ids]
        else:
            count = len(pieces.pop(rng.choice([n for n, p in enumerate(pieces) if p.span < 0])).ids)
        excess -= count
    return pieces
