"""Measures how often the model retrieves the right one of a fixed number of candidates."""

from typing import cast

import numpy as np

from twinstep import Batch, Evaluation
from twinstep_zoo.merlot_reserve.examples.routing import INVALID_BELOW
from twinstep_zoo.merlot_reserve.settings import SPAN_STREAMS, Pretraining

SILENCED = "silenced"
"""Names the mode in which every spectrogram is replaced by that of silence."""
MOST_EXAMPLES = 1024
_QUERIES_AT_ONCE = 512


def retrieval(evaluation: Evaluation) -> dict[str, float]:
    """Returns the retrieval accuracies and their chance levels.

    Candidates are pooled across held-out batches, so the batch size does not matter.
    """
    count = cast(Pretraining, evaluation.definition).retrieval_candidates
    found: dict[str, float] = {}
    heard, silenced = (_vectors(evaluation, mode) for mode in ("eval", SILENCED))
    for name in ("imgs_to_audio", "text_to_audio"):
        queries = heard[f"{name}/x"]
        pool = np.concatenate([heard[n] for n in (f"{name}/y", f"{name}/y_extra") if n in heard])
        found |= _scores(name, queries, pool, np.arange(len(queries)), count)
    for number, name in enumerate(SPAN_STREAMS):
        own = np.flatnonzero(
            (heard["span_stream"] == number) & (heard["span_score"] > INVALID_BELOW)
        )
        _, firsts, right = np.unique(heard["span_id"][own], True, True)
        pool = heard["stuff_to_span/y"][own[firsts]]
        found |= _scores(name, heard["stuff_to_span/x"][own], pool, right, count)
        if name == "audio2text" and len(own):
            deaf = silenced["stuff_to_span/x"][own]
            found[f"{name}_accuracy_{SILENCED}"] = accuracy(deaf, pool, right, count)
    return found


def _vectors(evaluation: Evaluation, mode: str) -> Batch:
    """Returns the held-out vectors, with a row for each frame, clip or span."""
    batches = list(evaluation.outputs("retrieve", MOST_EXAMPLES, mode))
    joined = {name: np.concatenate([each[name] for each in batches]) for name in batches[0]}
    whole = joined.pop("weight") > 0  # A damaged record has no weight.
    return {name: each[whole].reshape(-1, *each.shape[2:]) for name, each in joined.items()}


def _scores(
    name: str, queries: np.ndarray, pool: np.ndarray, right: np.ndarray, count: int
) -> dict[str, float]:
    if not len(queries):
        return {}
    chance = 1 / min(count, len(pool))
    return {f"{name}_accuracy": accuracy(queries, pool, right, count), f"{name}_chance": chance}


def accuracy(queries: np.ndarray, pool: np.ndarray, right: np.ndarray, count: int) -> float:
    """Returns the accuracy of picking the right one of `count` candidates. A tie is a miss.

    The result is the exact mean over all ways to draw the wrong candidates from the pool.
    """
    wrong, drawn = len(pool) - 1, min(count, len(pool)) - 1
    # Of r better candidates, none is drawn with chance C(wrong − r, drawn) / C(wrong, drawn).
    left = wrong - np.arange(wrong)
    chance_given = np.concatenate([[1.0], np.cumprod(np.maximum(left - drawn, 0) / left)])
    total = 0.0
    for first in range(0, len(queries), _QUERIES_AT_ONCE):
        part = slice(first, first + _QUERIES_AT_ONCE)
        scores = queries[part] @ pool.T
        own = np.take_along_axis(scores, right[part, None], 1)
        total += chance_given[wrong - (scores < own).sum(1)].sum()
    return float(total / len(queries))
