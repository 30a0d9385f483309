"""Computes the rFID and the Inception score of reconstructions, unless more training follows."""

import numpy as np

from twinstep import Evaluation
from twinstep_zoo.sheets import to_bytes

_SPLITS = 10


class Fidelity:
    def __init__(self, location: str) -> None:
        from twinstep_zoo.unitok.evaluation.networks import open_network

        self._label, self._network = open_network(location)

    def __call__(self, evaluation: Evaluation) -> dict[str, float]:
        if not evaluation.plan.last:
            return {}
        real, fake = [], []
        # Rank 0 alone runs the network, a batch at a time, so no rank waits long.
        for batch in evaluation.outputs("describe"):
            if evaluation.world.rank == 0 and (whole := batch["weight"] > 0).any():
                real.append(self._network(to_bytes(batch["image"][whole]))[0])
                fake.append(self._network(to_bytes(batch["reconstruction"][whole])))
        if sum(map(len, real)) < _SPLITS:
            return {}
        features, logits = (np.concatenate(each) for each in zip(*fake, strict=True))
        return {
            f"rfid{self._label}": frechet_distance(np.concatenate(real), features),
            # The score's splits need a random order, which the evaluation's shuffle provides.
            f"inception_score{self._label}": inception_score(logits),
        }


def frechet_distance(a: np.ndarray, b: np.ndarray) -> float:
    a, b = a.astype(np.float64), b.astype(np.float64)
    first, second = np.cov(a, rowvar=False), np.cov(b, rowvar=False)
    # Putting a square root of `first` on both sides of `second` gives a symmetric product, whose
    # eigenvalues are real.
    values, vectors = np.linalg.eigh(first)
    root = vectors * np.sqrt(values.clip(0))
    shared = np.sqrt(np.linalg.eigvalsh(root.T @ second @ root).clip(0)).sum()
    return float(np.square(a.mean(0) - b.mean(0)).sum() + np.trace(first + second) - 2 * shared)


def inception_score(logits: np.ndarray) -> float:
    logs = logits.astype(np.float64)
    logs -= np.logaddexp.reduce(logs, 1, keepdims=True)
    scores = []
    for n in range(_SPLITS):
        part = logs[n * len(logs) // _SPLITS : (n + 1) * len(logs) // _SPLITS]
        mean = np.logaddexp.reduce(part, 0) - np.log(len(part))
        scores.append(np.exp((np.exp(part) * (part - mean)).sum(1).mean()))
    return float(np.mean(scores))
