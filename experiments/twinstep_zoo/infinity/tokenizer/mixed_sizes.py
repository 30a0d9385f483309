"""Provides the data of the tokenizer's second stage, where each step draws its own resolution."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from twinstep import Batch, Draws, Source, UsageError
from twinstep.images import ImageSource


@dataclass(frozen=True)
class MixedSizes:
    """Reads each batch at a size drawn from `sizes`.

    A batch keeps its number of rows, so at a smaller size a row holds several pictures.
    """

    source: ImageSource
    sizes: Sequence[tuple[int, int]]

    @classmethod
    def of(cls, source: Source, sizes: Sequence[tuple[int, int]]) -> "MixedSizes":
        if not isinstance(source, ImageSource):
            raise UsageError("model.sizes needs a dataset that can resize, such as image_folder.")
        return cls(source, sizes)

    def __len__(self) -> int:
        return len(self.source)

    def epoch_order(self, positions: np.ndarray, size: int, *seed: object) -> np.ndarray:
        return self.source.epoch_order(positions, size, *seed)

    def read(self, indices: np.ndarray, draws: Draws) -> Batch:
        side, count = self.sizes[draws.shared().integers("size", len(self.sizes))[0]]
        source = replace(self.source, target=replace(self.source.target, height=side, width=side))
        members = np.column_stack([indices, draws.integers("company", len(source), count - 1)])
        positions = (count * draws.positions[:, None] + np.arange(count)).ravel()
        batch = source.read(members.ravel(), replace(draws, positions=positions))
        rows = {"image": batch["image"].reshape(len(indices), count, side, side, -1)}
        if "damaged" in batch:
            damaged = batch["damaged"].reshape(-1, count).any(1)
            rows |= {"damaged": damaged, "weight": (~damaged).astype(np.float32)}
        return rows
