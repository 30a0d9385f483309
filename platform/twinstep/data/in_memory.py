"""Holds examples in memory, and fingerprints arrays."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from twinstep.contracts.data import Batch
from twinstep.contracts.draws import Draws


@dataclass(frozen=True)
class Arrays:
    """Holds one split in memory, as a `Source`."""

    columns: Mapping[str, np.ndarray]
    """Maps each column's name to an array with a row for each example."""

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def read(self, indices: np.ndarray, draws: Draws) -> Batch:
        """Returns the rows at `indices` of every column. It does not use `draws`."""
        return {name: column[indices] for name, column in self.columns.items()}


def fingerprint(*arrays: np.ndarray) -> str:
    """Returns a hash of the arrays' types, shapes and values, for use as `Data.fingerprint`."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]
