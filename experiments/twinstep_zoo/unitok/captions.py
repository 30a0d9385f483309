"""Tokenises captions as they are read. Without captions, it makes them from class names."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from twinstep import Batch, Data, Draws, Source, UsageError
from twinstep.datasets import Buckets, buckets_of, decode_captions, shuffled
from twinstep_zoo import bpe
from twinstep_zoo.unitok.settings import TextTower


@dataclass(frozen=True)
class Tokenised:
    source: Source
    tower: TextTower
    class_names: list[str]

    def __len__(self) -> int:
        return len(self.source)

    @property
    def buckets(self) -> Buckets | None:
        return buckets_of(self.source)

    def epoch_order(self, *arguments: Any) -> np.ndarray:
        return getattr(self.source, "epoch_order", shuffled)(*arguments)

    def read(self, indices: np.ndarray, draws: Draws) -> Batch:
        batch = self.source.read(indices, draws)
        if "caption" in batch:
            captions = decode_captions(batch.pop("caption"))
        elif len(self.class_names) > 1:
            captions = [f"a photo of a {self.class_names[label]}." for label in batch["label"]]
        else:
            captions = [""] * len(indices)
        if self.tower.drop_words and draws.stream == "train":
            kept = draws.uniform("words", self.tower.context) >= self.tower.drop_words
            captions = list(map(_thinned, captions, kept))
        return batch | {"text": bpe.encode(captions, self.tower.context, self.tower.vocabulary)}


def _thinned(caption: str, kept: np.ndarray) -> str:
    return " ".join(itertools.compress(caption.split(), kept)) or caption


def check_vocabulary(tower: TextTower) -> None:
    if tower.vocabulary < bpe.UNMERGED:
        raise UsageError(
            f"model.text.vocabulary={tower.vocabulary} is too small to have an id for every byte. "
            f"Use at least {bpe.UNMERGED}."
        )


def tokenised(data: Data, tower: TextTower, class_names: list[str]) -> Data:
    check_vocabulary(tower)
    val = data.val and Tokenised(data.val, tower, class_names)
    return replace(data, train=Tokenised(data.train, tower, class_names), val=val)
