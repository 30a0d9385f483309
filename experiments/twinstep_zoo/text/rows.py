"""Reads rows of tokens from the cache: packed documents, or one chat a row."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from twinstep import Batch, Draws
from twinstep.caching import MappedArray
from twinstep_zoo.text.selection import Selection
from twinstep_zoo.text.tokenizer import load_tokenizer

IGNORED = -100
"""Marks a label that takes no part in the loss, as in the transformers library."""


@dataclass(frozen=True, kw_only=True)
class Rows:
    """Gives `input_ids` and unshifted `labels`. Rows are padded on the right with the end token."""

    tokens: MappedArray
    answers: MappedArray | None
    """Says which tokens of the chats are answers. Documents have None."""
    selection: Selection
    length: int
    end: int
    tokenizer_name: str | None
    chat_template: str | None

    def __len__(self) -> int:
        return self.selection.records if self.answers else -(-self.selection.tokens // self.length)

    def tokenizer(self) -> Any:
        """Returns the tokenizer that made these rows, with the chat template that it used."""
        return load_tokenizer(self.tokenizer_name, self.chat_template)

    def read(self, indices: np.ndarray, draws: Draws) -> Batch:
        rows = np.asarray(indices, np.int64)
        bounds = self.selection.bounds.array
        first, stop = (bounds[r] if self.answers else self._packed(r) for r in (rows, rows + 1))
        places = first[:, None] + np.arange(self.length)
        real = places < stop[:, None]
        places = np.minimum(places, stop[:, None] - 1)
        spans = np.searchsorted(bounds, places, side="right") - 1
        places += self.selection.starts.array[spans] - bounds[spans]

        ids = np.where(real, self.tokens.array[places], self.end).astype(np.int32)
        learnt = real & self.answers.array[places] if self.answers else real
        # Nothing predicts a row's first token. transformers' `Trainer` would count it for GPT-2.
        learnt[:, 0] = False
        return {"input_ids": ids, "labels": np.where(learnt, ids, np.int32(IGNORED))}

    def _packed(self, rows: np.ndarray) -> np.ndarray:
        """Returns where rows start. The last gets at least two tokens, so that it has a target."""
        total = self.selection.tokens
        return np.where(rows < len(self), np.minimum(rows * self.length, total - 2), total)
