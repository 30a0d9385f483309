"""Draws reconstructions, and measures retrieval and codebook usage, on the held-out data."""

import numpy as np

from twinstep import Evaluation
from twinstep_zoo.sheets import sheet
from twinstep_zoo.unitok.settings import USED_ABOVE, Settings

MOST_CANDIDATES = 50_000
"""Limits retrieval to this many examples, taken from the start of the evaluation's shuffle."""
_PICTURES, _AT_ONCE, _RANKS = 12, 1024, (1, 5, 10)


def reconstructions(evaluation: Evaluation) -> dict[str, np.ndarray]:
    """Returns a picture of originals above their reconstructions."""
    batches = list(evaluation.outputs("describe", samples=_PICTURES))
    rows = [np.concatenate([each[key] for each in batches]) for key in ("image", "reconstruction")]
    return {"reconstructions": sheet(np.stack(rows))}


def held_out(settings: Settings, evaluation: Evaluation) -> dict[str, float]:
    counts = np.zeros((settings.codebooks, settings.codes))
    kept: dict[str, list[np.ndarray]] = {"image_features": [], "text_features": [], "text": []}
    for batch in evaluation.outputs("describe"):
        batch = {name: each[batch["weight"] > 0] for name, each in batch.items()}
        for book, indices in enumerate(batch["indices"].swapaxes(0, 1)):
            counts[book] += np.bincount(indices.ravel(), minlength=settings.codes)
        room = MOST_CANDIDATES - sum(map(len, kept["text"]))
        for name, parts in kept.items():
            parts.append(batch[name][:room])
    shares = counts / np.maximum(1, counts.sum(1, keepdims=True))
    usage = float(np.mean(shares > USED_ABOVE / settings.codes))
    return {"codebook_usage": usage, **retrieval(*map(np.concatenate, kept.values()))}


def retrieval(images: np.ndarray, texts: np.ndarray, ids: np.ndarray) -> dict[str, float]:
    """Returns the recall from images to captions and from captions to images.

    Equal captions are one candidate, and a wrong candidate wins a tie.
    """
    _, first, caption_of = np.unique(ids, axis=0, return_index=True, return_inverse=True)
    if len(first) < 2:
        return {}
    texts, captions = texts[first], np.arange(len(first))
    ranks = {
        "recall": _ranks(images, caption_of, texts, captions),
        "text_to_image_recall": _ranks(texts, captions, images, caption_of),
    }
    return {
        f"{name}_at_{k}": float(np.mean(each < k)) for name, each in ranks.items() for k in _RANKS
    }


def _ranks(
    queries: np.ndarray, wanted: np.ndarray, candidates: np.ndarray, offered: np.ndarray
) -> np.ndarray:
    """Counts, for each query, the wrong candidates that do not score below its best right one."""
    parts = []
    for first in range(0, len(queries), _AT_ONCE):
        scores = queries[first : first + _AT_ONCE] @ candidates.T
        right = wanted[first : first + _AT_ONCE, None] == offered
        best = np.where(right, scores, -np.inf).max(1, keepdims=True)
        parts.append((~(scores < best) & ~right).sum(1))
    return np.concatenate(parts)
