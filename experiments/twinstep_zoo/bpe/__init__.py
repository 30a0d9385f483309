"""Implements CLIP's byte-pair encoding. A smaller vocabulary uses only the commonest merges."""

import functools
import gzip
import html
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from twinstep.settings import Within

CLIP_VOCABULARY = 49408
UNMERGED = 514
"""Counts the ids that need no merge.

Each byte has one id inside a word and one at a word's end. The other two are the start and end
markers, which come last in every vocabulary.
"""
Vocabulary = Annotated[int, Within(UNMERGED, CLIP_VOCABULARY)]

_WORDS = r"'(?:s|t|re|ve|m|ll|d)|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
_WORD_END = "</w>"


def encode(captions: Sequence[str], length: int, vocabulary: int = CLIP_VOCABULARY) -> np.ndarray:
    """Returns a row of `length` token ids for each caption.

    A row holds the start marker, at most `length` − 2 tokens, the end marker, and zeros as padding.
    The end marker is the largest id.
    """
    rows = np.zeros((len(captions), length), np.int32)
    for row, caption in zip(rows, captions, strict=True):
        ids = [vocabulary - 2, *pieces(caption, vocabulary)[: length - 2], vocabulary - 1]
        row[: len(ids)] = ids
    return rows


@functools.lru_cache(maxsize=2**14)
def pieces(caption: str, vocabulary: int = CLIP_VOCABULARY) -> tuple[int, ...]:
    """Returns all of a caption's token ids, without the start and end markers."""
    import ftfy

    text = html.unescape(html.unescape(ftfy.fix_text(caption)))
    return tuple(_tokenizer(vocabulary).encode(" ".join(text.split()).lower()).ids)


@functools.cache
def _tokenizer(vocabulary: int) -> Any:
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers

    if not UNMERGED <= vocabulary <= CLIP_VOCABULARY:
        raise ValueError(
            f"CLIP's encoding has {UNMERGED} to {CLIP_VOCABULARY} ids, not {vocabulary}."
        )
    with gzip.open(Path(__file__).with_name("merges.txt.gz"), "rt", encoding="utf-8") as file:
        merges: list[Any] = [tuple(next(file).split()) for _ in range(vocabulary - UNMERGED)]
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*letters, *(each + _WORD_END for each in letters), *map("".join, merges)]
    ids = {token: number for number, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(ids, merges, end_of_word_suffix=_WORD_END))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS), "removed", invert=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return tokenizer
