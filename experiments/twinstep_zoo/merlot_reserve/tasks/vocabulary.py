"""Settles which tokens a task's texts become: the model's own, or those that records hold."""

import functools
from dataclasses import dataclass
from pathlib import Path

from twinstep import Facts, UsageError, terminal
from twinstep.weights import HUB, open_weights
from twinstep_zoo.merlot_reserve import tokens
from twinstep_zoo.merlot_reserve.settings import Backbone

Tokens = list[int]

ANSWER, RATIONALE = "answer: ", "rationale: "
"""Separate a query from a choice."""
_RELEASED = {ANSWER: [2216, 35, 149], RATIONALE: [19283, 1406, 35, 149]}
_RELEASED_SIZE = 32768


@dataclass(frozen=True)
class Vocabulary:
    size: int
    tokenizer: tokens.Tokenizer | None = None
    """Is None for records, which hold the ids of the original's tokenizer."""

    def encode(self, text: str) -> Tokens:
        assert self.tokenizer
        return self.tokenizer.encode(text)

    @functools.cached_property
    def separators(self) -> dict[str, Tokens]:
        return {text: self.encode(text) for text in _RELEASED} if self.tokenizer else _RELEASED


def known_tokenizer(s: Backbone, facts: Facts, needed: bool) -> tokens.Tokenizer | None:
    """Returns the tokenizer that the weights came with, or else the one that the settings name."""
    if "tokenizer" in facts or (needed and not s.tokenizer):
        return tokens.of_facts(facts, "The model")
    return tokens.load(s.tokenizer, s.vocab_size) if s.tokenizer else None


def for_records(s: Backbone, facts: Facts) -> tuple[Vocabulary, tokens.Tokenizer | None]:
    """Returns the vocabulary of records, and the model's tokenizer if it is the same one."""
    if s.vocab_size <= max(map(max, _RELEASED.values())):
        raise UsageError(
            f"Records hold the ids of the original's {_RELEASED_SIZE:,} tokens, and "
            f"model.vocab_size={s.vocab_size} has no room for them. Start from released weights, "
            "or use the dataset's own files."
        )
    tokenizer = None if _lacks_tokenizer(s, facts) else known_tokenizer(s, facts, needed=False)
    if tokenizer and not tokenizer.is_released:
        terminal.warn(
            "Records hold the ids of the original's tokenizer, but this model has another, so "
            "they mean other words to it. Start from released weights, or use the dataset's own "
            "files."
        )
        tokenizer = None
    return Vocabulary(s.vocab_size), tokenizer


def _lacks_tokenizer(s: Backbone, facts: Facts) -> bool:
    """Says whether `model.tokenizer` names weights that were converted without one."""
    if "tokenizer" in facts or not s.tokenizer:
        return False
    names_weights = s.tokenizer.startswith(HUB) or Path(s.tokenizer).is_dir()
    return names_weights and "tokenizer" not in open_weights(s.tokenizer).card.get("facts", {})
