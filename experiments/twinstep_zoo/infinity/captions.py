"""Chooses among a record's captions by the original's rules, and lists those of any source."""

import itertools
from dataclasses import dataclass

import numpy as np

from twinstep import Draws, Source
from twinstep.datasets import decode_captions
from twinstep.images import ImageSource, Store

_ENOUGH_WORDS = 15
_CHOICES = tuple(itertools.product((0, 1 - 2**-24), (np.arange(32) + 0.5) / 32))
"""Lists draws that reach the short caption, and every cut of a long one of up to 33 sentences."""


def chosen_caption(long: str, short: str, brief: bool, cuts: bool, uniform: float) -> str:
    """Returns the caption to train on, which is the short one if there is one and `brief` is set.

    With `cuts`, the long caption is cut after a sentence that the random number `uniform` picks.
    """
    if short and (brief or not long):
        caption = short
    else:
        caption = _first_sentences(long, brief, uniform) if cuts else long
    # Drop an image generator's options, as in `--ar 3:2`, from the end of the prompt.
    before = caption.partition("--")[0]
    return before if before.strip() else caption


def _first_sentences(long: str, brief: bool, uniform: float) -> str:
    pieces = [each for each in long.split(".") if each]
    least = 1 if pieces and len(pieces[0].split(" ")) >= _ENOUGH_WORDS else 2
    if brief:
        return ".".join(pieces[:least])
    if len(pieces) <= least:
        return long
    return ".".join(pieces[: least + 1 + int(float(uniform) * (len(pieces) - least))])


def captions_of(source: Source, indices: np.ndarray, draws: Draws) -> list[str]:
    if isinstance(source, ImageSource):
        return source.captions(indices, draws)
    return decode_captions(source.read(indices, draws)["caption"])


def every_caption(source: Source, indices: np.ndarray) -> list[str]:
    """Returns each caption that these examples can draw, once."""
    found = captions_of(source, indices, Draws(0, "eval", 0, indices))
    store = type(source.split.store) if isinstance(source, ImageSource) else Store
    for choice in _CHOICES if store.drawn_caption is not Store.drawn_caption else ():
        found += captions_of(source, indices, _Chosen(0, "eval", 0, indices, choice))
    return list(dict.fromkeys(found))


@dataclass(frozen=True)
class _Chosen(Draws):
    """Gives every example the same two numbers to choose its caption with."""

    choice: tuple[float, ...]

    def uniform(self, name: str, *shape: int) -> np.ndarray:
        return np.tile(np.array(self.choice, np.float32), (len(self.positions), 1))
