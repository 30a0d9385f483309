"""Examples that are held in memory."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from twinstep.contracts.data import Batch
from twinstep.contracts.draws import Draws


@dataclass(frozen=True)
class Arrays:
    """A split that is held in memory."""

    columns: Mapping[str, np.ndarray]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def read(self, indices: np.ndarray, draws: Draws) -> Batch:
        return {name: column[indices] for name, column in self.columns.items()}


def fingerprint(*arrays: np.ndarray) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]
