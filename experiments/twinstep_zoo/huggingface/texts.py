"""Holds a classifier's texts as tokens, and pads them into batches."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from twinstep import Batch, Draws, terminal
from twinstep.caching import Meter

_AT_ONCE, _WIDTH_STEP = 1024, 8


@dataclass(frozen=True)
class Texts:
    columns: dict[str, np.ndarray]
    """Holds the tokens of all texts end to end, and their types if the tokenizer has those."""
    starts: np.ndarray
    width: int
    """Gives the tokens in a row, which are enough for the longest text."""
    padding: int

    @classmethod
    def of(cls, cells: Sequence[Sequence[str]], tokenizer: Any, length: int, name: str) -> Self:
        """Tokenises one column of texts, or the two of pairs, and says how many are cut."""
        parts: dict[str, list[np.ndarray]] = {}
        lengths, cut, total = [0], 0, len(cells[0])
        with Meter(f"Tokenising the {name}", "texts") as meter:
            for first in range(0, total, _AT_ONCE):
                texts = [list(each[first : first + _AT_ONCE]) for each in cells]
                encoded = tokenizer(*texts, return_attention_mask=False, verbose=False)
                if too_long := sum(len(row) > length for row in encoded.input_ids):
                    limit = {"truncation": True, "max_length": length}
                    encoded = tokenizer(*texts, return_attention_mask=False, **limit)
                for key, rows in encoded.items():
                    flat = np.fromiter(itertools.chain.from_iterable(rows), np.int32)
                    parts.setdefault(key, []).append(flat)
                lengths += map(len, encoded.input_ids)
                cut += too_long
                meter.tick(len(texts[0]))
        if cut:
            terminal.warn(
                f"{cut:,} of the {total:,} {name} are cut to model.length={length} tokens."
            )
        width = min(length, -(-max(1, *lengths) // _WIDTH_STEP) * _WIDTH_STEP)
        columns = {key: np.concatenate([*each, [0]], dtype=np.int32) for key, each in parts.items()}
        return cls(columns, np.cumsum(lengths), width, tokenizer.pad_token_id)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def padded(self, rows: np.ndarray) -> Batch:
        places = self.starts[rows, None] + np.arange(self.width)
        is_real = places < self.starts[rows + 1, None]
        batch = {
            key: np.where(
                is_real, each.take(places, mode="clip"), self.padding * (key == "input_ids")
            )
            for key, each in self.columns.items()
        }
        is_real[:, 0] = True  # An empty text would have nothing to attend to.
        return batch | {"attention_mask": is_real.astype(np.int32)}


@dataclass(frozen=True)
class Labelled:
    texts: Texts
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.texts)

    def read(self, indices: np.ndarray, draws: Draws) -> Batch:
        return self.texts.padded(indices) | {"label": self.labels[indices]}
