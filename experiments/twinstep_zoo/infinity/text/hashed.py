"""Defines the built-in encoder, which gives each word a fixed random vector and has no weights."""

import functools
import re
import unicodedata
from dataclasses import dataclass

import numpy as np

from twinstep import Draws

WIDTH = 128
_SPELLING, _PLACE = 0.5, 0.25


@dataclass(frozen=True)
class HashedWords:
    """Embeds words so that those sharing trigrams, like `heart` and `hearts`, come out similar."""

    width: int
    length: int

    def encode(self, caption: str) -> np.ndarray:
        words = enumerate(_words(caption)[: self.length])
        return np.stack([_word(w, self.width) + _PLACE * _vector(n, self.width) for n, w in words])

    def count(self, caption: str) -> int:
        return len(_words(caption))


def _words(caption: str) -> list[str]:
    # A damaged example has an empty caption, but attention needs at least one token.
    return re.findall(r"\w+|[^\w\s]", unicodedata.normalize("NFKC", caption).casefold()) or [""]


@functools.lru_cache(maxsize=2**14)
def _word(word: str, width: int) -> np.ndarray:
    marked = f"<{word}>"
    runs = [_vector(f"run {marked[n : n + 3]}", width) for n in range(max(1, len(word)))]
    return _vector(marked, width) + _SPELLING / len(runs) ** 0.5 * np.sum(runs, 0)


@functools.lru_cache(maxsize=2**14)
def _vector(name: str | int, width: int) -> np.ndarray:
    # Twinstep's own hash draws the signs, so that a prompt has the same features on any machine.
    signs = Draws(0, "words", 0, np.zeros(1, np.int64)).integers(str(name), 2, width)[0]
    return (2 * signs - 1).astype(np.float32)
