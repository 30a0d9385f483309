"""Defines evaluators for `eval.evaluators` that compare the model with trivial baselines."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from twinstep import Batch, Draws, Evaluation, Source
from twinstep.datasets import Buckets, buckets_of, encode_captions, shuffled
from twinstep.settings import Positive
from twinstep_zoo.infinity.captions import captions_of


@dataclass(frozen=True)
class CommonestBits:
    """Measures held-out bit accuracy when each bit is guessed as its commonest training value."""

    samples: Positive = 4096
    """Limits how many training examples are counted."""

    def __call__(self, evaluation: Evaluation) -> dict[str, float]:
        votes: dict[tuple[int, ...], Any] = defaultdict(int)
        everything = replace(evaluation.config, eval=replace(evaluation.config.eval, samples=None))
        training = _on(replace(evaluation, config=everything), evaluation.data.train)
        for bucket, bits in _bits(training, self.samples):
            votes[bucket] += (2 * bits.astype(np.int64) - 1).sum(0)
        right = total = 0
        for bucket, bits in _bits(evaluation):
            right, total = right + (bits == (votes[bucket] > 0)).sum(), total + bits.size
        return {"commonest_bit_accuracy": right / total}


def _bits(evaluation: Evaluation, samples: int | None = None) -> Iterator[tuple[Any, np.ndarray]]:
    return (
        (each["code"].shape[1:], each["bits"]) for each in evaluation.outputs("encode", samples)
    )


@dataclass(frozen=True)
class CaptionGain:
    """Measures how much wrong captions raise the held-out loss, and that gain's standard error."""

    def __call__(self, evaluation: Evaluation) -> dict[str, float]:
        assert evaluation.data.val is not None
        true, false = (
            np.concatenate([batch["loss"] for batch in each.outputs("score")])
            for each in (evaluation, _on(evaluation, Miscaptioned.of(evaluation.data.val)))
        )
        gains = (false - true).astype(np.float64)
        error = gains.std(ddof=1) / np.sqrt(len(gains)) if len(gains) > 1 else np.nan
        return {"caption_gain": gains.mean(), "caption_gain_error": error}


@dataclass(frozen=True)
class Miscaptioned:
    source: Source
    donors: np.ndarray
    buckets: Buckets | None

    @classmethod
    def of(cls, source: Source) -> "Miscaptioned":
        """Moves each caption one place along a shuffled ring, so that none keeps its picture."""
        ring = shuffled(np.arange(len(source)), len(source), "captions")
        return cls(source, np.roll(ring, 1)[np.argsort(ring)], buckets_of(source))

    def __len__(self) -> int:
        return len(self.source)

    def read(self, indices: np.ndarray, draws: Draws) -> Batch:
        batch = self.source.read(indices, draws)
        captions = captions_of(self.source, self.donors[indices], draws)
        return batch | {"caption": encode_captions(captions, batch["caption"].shape[1])}


def _on(evaluation: Evaluation, source: Source) -> Evaluation:
    return replace(evaluation, data=replace(evaluation.data, val=source))
