"""Computes top-k accuracy and PR-AUC, pooled over a whole split."""

import tempfile
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np

from twinstep import Batch, Evaluation
from twinstep_zoo.splice.data.genes import SITES

MULTIPLES = (0.5, 1, 2, 4)
"""Lists the values of k. If there are n true sites, the best k · n positions are selected."""
_POSITION = np.dtype([("score", np.float32), ("true", bool)])
_CHUNK = 1 << 20


def ranking(evaluation: Evaluation) -> dict[str, float]:
    return pooled(evaluation.outputs("classify"))


def pooled(batches: Iterable[Batch]) -> dict[str, float]:
    """Returns the metrics of batches with `probabilities` and `labels`.

    Windows without any label are left out.
    """
    # A human split has 10⁸ positions, so scores stay on disk until all true sites are known.
    with tempfile.TemporaryFile() as acceptors, tempfile.TemporaryFile() as donors:
        pools = {"acceptor": _Pool(acceptors), "donor": _Pool(donors)}
        for batch in batches:
            kept = batch["labels"].any((1, 2))
            for site, pool in pools.items():
                pool.add(*(batch[k][kept, :, SITES[site]] for k in ("probabilities", "labels")))
        return {
            f"{site}_{name}": value
            for site, pool in pools.items()
            for name, value in pool.scores().items()
        }


class _Pool:
    """Collects one class's scores. Memory grows with the true sites, not with the positions."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._true_scores = file, [np.empty(0, np.float32)]

    def add(self, scores: np.ndarray, truth: np.ndarray) -> None:
        positions = np.empty(scores.size, _POSITION)
        positions["score"], positions["true"] = np.nan_to_num(scores).ravel(), truth.ravel()
        self._true_scores.append(positions["score"][positions["true"]])
        self._file.write(positions.tobytes())

    def scores(self) -> dict[str, float]:
        true_scores = np.concatenate(self._true_scores)
        if not (count := len(true_scores)):
            return {}
        found = {"num_true": float(count), "auc": self._average_precision(true_scores)}
        best = self._best(int(max(MULTIPLES) * count))
        for k in MULTIPLES:
            if len(chosen := best[: int(k * count)]):
                found[f"{k}_accuracy"] = chosen["true"].sum() / (min(count, len(chosen)) + 1e-6)
                found[f"{k}_threshold"] = float(chosen["score"][-1])
        return found

    def _best(self, count: int) -> np.ndarray:
        """Returns the `count` best positions, best first. Among ties, later positions win."""
        best = np.empty(0, _POSITION)
        for chunk in self._chunks():
            floor = best["score"][0] if len(best) == count else -np.inf
            best = np.concatenate([best, chunk[chunk["score"] >= floor]])
            best = best[np.argsort(best["score"], kind="stable")[-count:]]
        return best[::-1]

    def _average_precision(self, true_scores: np.ndarray) -> float:
        """Returns the area under the precision-recall curve.

        Recall rises only at a true site's score, so no other threshold adds to the sum.
        """
        thresholds, true = np.unique(true_scores, return_counts=True)
        entering = np.zeros(len(thresholds) + 1, np.int64)
        for chunk in self._chunks():
            passed = np.searchsorted(thresholds, chunk["score"], side="right")
            entering += np.bincount(passed, minlength=len(entering))
        precision = true[::-1].cumsum() / entering[:0:-1].cumsum()
        return float(precision @ true[::-1] / true.sum())

    def _chunks(self) -> Iterator[np.ndarray]:
        self._file.seek(0)
        while chunk := self._file.read(_CHUNK * _POSITION.itemsize):
            yield np.frombuffer(chunk, _POSITION)
