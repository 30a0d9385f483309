"""Computes the Fréchet distance between sets of features, and the Inception score of logits."""

import numpy as np

SPLITS = 10
"""Gives the number of parts that the Inception score averages, so also the fewest pictures."""


class Moments:
    """Accumulates the mean and covariance of features, in memory that their count does not grow."""

    def __init__(self) -> None:
        self.count = 0
        self.mean, self._scatter = np.zeros(1), np.zeros((1, 1))

    def add(self, features: np.ndarray) -> "Moments":
        """Adds a batch of shape (picture, feature), and returns these moments."""
        if count := len(features):
            mean = features.mean(0, dtype=np.float64)
            centred, shift, total = features - mean, mean - self.mean, self.count + count
            # Chan's update merges centred sums, which keeps the digits that raw squares would lose.
            rows = np.vstack([centred, shift * np.sqrt(self.count * count / total)])
            self._scatter = self._scatter + rows.T @ rows
            self.count, self.mean = total, self.mean + shift * count / total
        return self

    @property
    def covariance(self) -> np.ndarray:
        """Returns the unbiased covariance, which needs two or more pictures."""
        if self.count < 2:
            raise ValueError(f"A covariance needs two or more pictures, not {self.count}.")
        return self._scatter / (self.count - 1)

    def distance_to(self, other: "Moments") -> float:
        """Returns the squared Fréchet distance between the two Gaussians, which is the FID."""
        first, second = self.covariance, other.covariance
        # Putting a square root of `first` on both sides of `second` gives a symmetric product,
        # whose eigenvalues are real.
        values, vectors = np.linalg.eigh(first)
        root = vectors * np.sqrt(values.clip(0))
        shared = np.sqrt(np.linalg.eigvalsh(root.T @ second @ root).clip(0)).sum()
        means = np.square(self.mean - other.mean).sum()
        return float(means + np.trace(first + second) - 2 * shared)


def frechet_distance(a: np.ndarray, b: np.ndarray) -> float:
    """Returns the FID of two sets of features, each of shape (picture, feature)."""
    return Moments().add(a).distance_to(Moments().add(b))


def inception_score(logits: np.ndarray) -> float:
    """Returns the mean score of `SPLITS` contiguous parts, so the rows must be in random order."""
    logs = logits.astype(np.float64)
    logs -= np.logaddexp.reduce(logs, 1, keepdims=True)
    scores = []
    for n in range(SPLITS):
        part = logs[n * len(logs) // SPLITS : (n + 1) * len(logs) // SPLITS]
        mean = np.logaddexp.reduce(part, 0) - np.log(len(part))
        scores.append(np.exp((np.exp(part) * (part - mean)).sum(1).mean()))
    return float(np.mean(scores))
