"""Builds the stream `random_text`, which is prose with hidden spans."""

from collections.abc import Callable

import numpy as np

from twinstep_zoo.merlot_reserve.data.prose import Prose
from twinstep_zoo.merlot_reserve.examples.streams import Piece, Stream, laid_out
from twinstep_zoo.merlot_reserve.settings import Pretraining
from twinstep_zoo.merlot_reserve.tokens import MASK, Tokenizer

_PER_MILLE = np.array([32, 52, 88, 118, 137, 137, 125, 103, 77, 54, 34, 20, 12, 7, 4])
"""Gives the frequencies of pieces of 1 to 15 tokens, which follow the lengths of spoken spans."""
_SAVED_BY_A_MASK = 163 / 38
_MIXED_WEIGHT = 0.2
_CHARACTERS_PER_TOKEN = 10
"""Overestimates a token's length, so that prose is left on both sides of the window."""


def passage(
    s: Pretraining, prose: Prose, tokenizer: Tokenizer, rng: np.random.Generator
) -> list[int]:
    """Returns the tokens of a random stretch of the prose, which are enough for the stream."""
    return tokenizer.encode(prose.passage(rng.random(), _window_size(s) * _CHARACTERS_PER_TOKEN))


def random_text(
    s: Pretraining, tokens: list[int], is_wordlike: Callable[[int], bool], rng: np.random.Generator
) -> Stream:
    size = _window_size(s)
    start = int(rng.integers(max(0, len(tokens) - size) + 1))
    window = tokens[start : start + size]
    ends = np.cumsum(1 + rng.choice(len(_PER_MILLE), size, p=_PER_MILLE / _PER_MILLE.sum()))
    bounds = zip([0, *ends], ends, strict=False)
    pieces = [Piece(window[first:end]) for first, end in bounds if first < len(window)]

    # The smallest of exponential draws over weights are a weighted sample without replacement.
    weights = [1 if all(map(is_wordlike, p.ids)) else _MIXED_WEIGHT for p in pieces]
    hidden = np.sort(np.argsort(rng.exponential(size=len(pieces)) / weights)[: s.text_span_budget])
    spans: list[list[int]] = [[] for _ in range(s.text_span_budget)]
    for span, number in enumerate(hidden):
        spans[span] = list(filter(is_wordlike, pieces[number].ids))
        pieces[number] = Piece([MASK], span=2 * s.hidden_clips + span)

    spare = max(0, s.text_room - sum(len(each.ids) for each in pieces))
    after = tokens[start + size :]
    before = tokens[max(0, start - max(spare // 2, spare - len(after))) : start]
    entries = laid_out([Piece(before), *pieces, Piece(after[:spare])], s.seq_len)[: s.seq_len]
    entries[s.text_room :] = laid_out([], 1)
    return Stream(entries[None], spans)


def _window_size(s: Pretraining) -> int:
    return s.text_room + round(s.text_span_budget * _SAVED_BY_A_MASK)
