"""Reads a few examples, to show a model their shapes or to tell one split from another."""

import numpy as np

from twinstep.contracts.data import Batch, Source
from twinstep.contracts.draws import Draws
from twinstep.contracts.seeding import seeded
from twinstep.data.batches import as_columns
from twinstep.data.collation import digest
from twinstep.data.loaders.loader import Loader
from twinstep.data.loaders.stream_reader import first_examples

_SAMPLED = 32


def sample_batch(source: Source) -> Batch:
    """Returns the columns of a batch of one example, without the column `weight`."""
    if isinstance(source, Loader) and source.is_stream:
        return as_columns(source.collate(first_examples(source, 1), seed=0), 1)
    rows = np.arange(1)
    return as_columns(source.read(rows, Draws(0, "sample", 0, rows)), 1)


def sample_digest(source: Source) -> str:
    """Hashes a source's size and some evenly spaced examples, or a stream's first ones."""
    with seeded(0):
        if isinstance(source, Loader) and source.is_stream:
            return digest(first_examples(source, _SAMPLED))
        # They are read one at a time, since they may differ in shape.
        rows = np.linspace(0, len(source) - 1, min(_SAMPLED, len(source)), dtype=int)[:, None]
        examples = [source.read(row, Draws(0, "sample", 0, row)) for row in rows]
    return digest([len(source), examples])
