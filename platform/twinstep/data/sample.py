"""Reads a few examples, for a model that needs to see their shapes."""

import numpy as np

from twinstep.contracts.data import Batch, Source
from twinstep.contracts.draws import Draws
from twinstep.contracts.trees import flattened


def sample_batch(source: Source) -> Batch:
    """Returns the columns of a batch of one or more examples, without the column `weight`."""
    rows = np.arange(1)
    columns = flattened(source.read(rows, Draws(0, "sample", 0, rows)))
    arrays = {name: np.asarray(column) for name, column in columns.items()}
    return {n: a.astype(np.float32) if a.dtype == np.float64 else a for n, a in arrays.items()}
