"""Reads batches ahead of the step that needs them, with Grain."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from twinstep.data.dataset import Batch
from twinstep.data.order import import_grain
from twinstep.data.workers import Batches, in_workers
from twinstep.errors import RunError, UsageError

_AHEAD = 4


@contextlib.contextmanager
def prefetched(batches: Batches, start: int = 0, workers: int = 0) -> Iterator[Iterator[Batch]]:
    with contextlib.ExitStack() as stack:
        if workers:
            batches = stack.enter_context(in_workers(batches, workers))
        grain = import_grain()
        ahead = max(_AHEAD, 2 * workers)
        threads = grain.ReadOptions(num_threads=workers or 1, prefetch_buffer_size=ahead)
        stream = grain.MapDataset.source(_Guarded(batches))[start:].to_iter_dataset(threads)
        yield map(_unguarded, stack.enter_context(contextlib.closing(iter(stream))))


@dataclass(frozen=True)
class _Guarded:
    """Carries a failure with a known cause past Grain, which would bury it in a traceback."""

    batches: Batches

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, number: int) -> Batch | Exception:
        try:
            return self.batches[number]
        except (UsageError, RunError) as error:
            return error


def _unguarded(batch: Batch | Exception) -> Batch:
    if isinstance(batch, Exception):
        raise batch
    return batch
