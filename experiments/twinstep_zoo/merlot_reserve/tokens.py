"""Trains, loads and applies the byte-level BPE tokenizer."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twinstep import UsageError
from twinstep.weights import HUB, check_location, open_weights

PAD, START, END, MASK, MASKAUDIO, AUDIOSPAN, LTOVPOOL = range(7)
_MARKERS = ("PAD", "START", "END", "MASK", "MASKAUDIO", "AUDIOSPAN", "LTOVPOOL")
_SPECIAL = [f"<|{name}|>" for name in (*_MARKERS, "unused7", "unused8", "unused9")]
SMALLEST_TRAINED = 256 + len(_SPECIAL)
_RELEASED_PROBE = "answer: ", [2216, 35, 149]
"""Gives a text with its tokens under the original's tokenizer, which tell that one from others."""
_WORD_CHARACTERS = re.compile(r"[a-zA-Z0-9 ']*")


@dataclass(frozen=True)
class Tokenizer:
    json: str
    """Holds the tokenizer as the package `tokenizers` saves it. An export stores this text."""

    @property
    def is_released(self) -> bool:
        """Says whether this is the original's `lowercase_encoder.json`."""
        text, ids = _RELEASED_PROBE
        return self.encode(text) == ids

    def encode(self, text: str) -> list[int]:
        return list(_parsed(self.json).encode(text, add_special_tokens=False).ids)

    def encode_word(self, word: str) -> list[int]:
        return _word(self, word)

    def is_wordlike(self, token: int) -> bool:
        """Returns whether the token has only ASCII letters, digits, spaces and apostrophes."""
        return is_ordinary(token) and _is_wordlike(self, token)


def is_ordinary(token: int) -> bool:
    """Returns whether the token is none of the markers."""
    return token > LTOVPOOL


@functools.lru_cache(maxsize=4)
def _parsed(json: str) -> Any:
    import tokenizers

    parsed = tokenizers.Tokenizer.from_str(json)
    parsed.encode_special_tokens = True  # A subtitle that spells out a marker stays text.
    parsed.no_padding()
    parsed.no_truncation()
    return parsed


@functools.lru_cache(maxsize=2**17)
def _word(tokenizer: Tokenizer, word: str) -> list[int]:
    return tokenizer.encode(word)


@functools.lru_cache(maxsize=2**17)
def _is_wordlike(tokenizer: Tokenizer, token: int) -> bool:
    return bool(_WORD_CHARACTERS.fullmatch(_parsed(tokenizer.json).decode([token])))


def train(texts: Iterable[str], size: int) -> Tokenizer:
    from tokenizers import Tokenizer as Native
    from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

    native = Native(models.BPE())
    steps = [normalizers.NFKD(), normalizers.StripAccents(), normalizers.Lowercase()]
    native.normalizer = normalizers.Sequence(steps)
    native.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    native.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=_SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    native.train_from_iterator(texts, trainer)
    return Tokenizer(native.to_str())


def load(location: str, size: int) -> Tokenizer:
    """Loads a tokenizer from a file, or from a run or export that was trained with it."""
    check_location(location, "model.tokenizer")
    if location.startswith(HUB) or Path(location).is_dir():
        tokenizer = of_facts(open_weights(location).card.get("facts", {}), location)
    else:
        tokenizer = Tokenizer(Path(location).read_text("utf-8-sig", errors="replace"))
    try:
        parsed = _parsed(tokenizer.json)
    except Exception as error:  # The package raises no more specific type.
        raise UsageError(f"{location} is not a tokenizer.json: {error}") from None
    markers = parsed.get_added_tokens_decoder()
    if not all(token in markers and markers[token].special for token in range(len(_MARKERS))):
        raise UsageError(
            f"The tokenizer in {location} must have special tokens with the ids 0 to 6, for "
            f"{', '.join(_MARKERS)}."
        )
    if (needed := max(parsed.get_vocab().values()) + 1) > size:
        raise UsageError(
            f"The tokenizer in {location} has {needed} entries, more than model.vocab_size={size}."
        )
    return tokenizer


def of_facts(facts: Any, origin: str) -> Tokenizer:
    if "tokenizer" not in facts:
        raise UsageError(
            f"{origin} holds no tokenizer. If it was converted, put the release's "
            "lowercase_encoder.json beside the weights and convert them again. If it was trained "
            "on records without one, add model.tokenizer=lowercase_encoder.json."
        )
    return Tokenizer(facts["tokenizer"])
