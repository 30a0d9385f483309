"""Continues prompts with a language model, token by token, on any backend and layout."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from twinstep import Predictor
from twinstep.datasets import stable_hash
from twinstep.settings import Amount, Fraction, Positive, SettingError

_WIDTH_STEP, _AT_ONCE = 64, 8


@dataclass(frozen=True, kw_only=True)
class Generation:
    """Describes how prompts are continued, during training and by `predict`."""

    tokens: Positive = 48
    """Limits the tokens that are added to a prompt."""
    temperature: Amount = 0.0
    """Divides the logits before a token is drawn. With 0, the likeliest is taken."""
    top_p: Fraction = 1.0
    """Draws only among the likeliest tokens that together have this probability."""

    def __post_init__(self) -> None:
        if self.top_p < 1 and not self.temperature:
            raise SettingError("top_p has no effect without a temperature above 0.")


@dataclass(frozen=True)
class Generator:
    settings: Generation
    predictor: Predictor
    tokenizer: Any
    context: int | None

    def continued(self, prompts: Sequence[Sequence[int]]) -> list[str]:
        """Returns the text that follows each prompt's tokens, up to the first special token."""
        added = self.tokenizer.added_tokens_decoder
        special = {*self.tokenizer.all_special_ids, *(n for n in added if added[n].special)}
        ends = special - {self.tokenizer.unk_token_id} | {self.tokenizer.eos_token_id}
        rows = [
            row
            for first in range(0, len(prompts), _AT_ONCE)
            for row in self._extended(prompts[first : first + _AT_ONCE], first, ends)
        ]
        return [self._added(prompt, row) for prompt, row in zip(prompts, rows, strict=True)]

    def _added(self, prompt: Sequence[int], row: Sequence[int]) -> str:
        # Some tokenizers drop the space before a word that is decoded on its own.
        before, whole = self.tokenizer.decode(list(prompt)), self.tokenizer.decode(list(row))
        if whole.startswith(before):
            return whole.removeprefix(before)
        return self.tokenizer.decode(list(row[len(prompt) :]))

    def _extended(
        self, prompts: Sequence[Sequence[int]], first: int, ends: Collection[int]
    ) -> list[list[int]]:
        rows, open_rows = [list(each) for each in prompts], set(range(len(prompts)))
        seeds = (stable_hash(self.predictor.seed, first + n) for n in range(len(rows)))
        generators = list(map(np.random.default_rng, seeds))
        # Each width is compiled anew on JAX, so there is one for all steps.
        width = -(-(max(map(len, rows)) + self.settings.tokens) // _WIDTH_STEP) * _WIDTH_STEP
        width = min(width, self.context or width)
        for _ in range(self.settings.tokens):
            logits = self._next_logits([row[-width:] for row in rows], width)
            for number in sorted(open_rows):
                if (token := self._chosen(logits[number], generators[number])) in ends:
                    open_rows.remove(number)
                else:
                    rows[number].append(token)
            if not open_rows:
                break
        return rows

    def _next_logits(self, rows: Sequence[Sequence[int]], width: int) -> np.ndarray:
        batch = {
            "input_ids": np.array([[*row, *[0] * (width - len(row))] for row in rows], np.int32),
            "last": np.array([len(row) - 1 for row in rows], np.int32),
        }
        # A model may have more embeddings than there are tokens.
        return self.predictor.call("next_token", batch)["logits"][:, : len(self.tokenizer)]

    def _chosen(self, logits: np.ndarray, generator: np.random.Generator) -> int:
        if not self.settings.temperature or not np.isfinite(logits.max()):
            return int(logits.argmax())
        order = np.argsort(-logits, kind="stable")
        weights = np.exp((logits[order].astype(float) - logits.max()) / self.settings.temperature)
        summed = np.cumsum(weights)
        kept = summed[: np.searchsorted(summed, self.settings.top_p * summed[-1]) + 1]
        return int(order[np.searchsorted(kept, generator.random() * kept[-1])])
