"""Reads a few examples, for a model that needs to see their shapes."""

import numpy as np

from twinstep.contracts.data import Batch, Source
from twinstep.contracts.draws import Draws
from twinstep.data.batches import as_columns
from twinstep.data.loaders.loader import Loader
from twinstep.data.loaders.stream_reader import first_examples


def sample_batch(source: Source) -> Batch:
    """Returns the columns of a batch of one example, without the column `weight`."""
    if isinstance(source, Loader) and source.is_stream:
        return as_columns(source.collate(first_examples(source, 1), seed=0), 1)
    rows = np.arange(1)
    return as_columns(source.read(rows, Draws(0, "sample", 0, rows)), 1)
