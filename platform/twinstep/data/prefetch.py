"""Reads batches ahead of the step that needs them, with Grain."""

import contextlib
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass

from twinstep.contracts.data import Batch, Batches
from twinstep.data.shuffling import import_grain
from twinstep.data.workers import Workers, in_workers
from twinstep.errors import RunError, UsageError

_AHEAD = 4
_WORTH_A_THREAD, _SLOW_READS = 5e-4, 3
"""Sets the seconds that `_SLOW_READS` reads in a row must each exceed to move to a thread.

Handing a batch over costs a fifth of a millisecond, so quicker reads stay in the main thread.
"""


@contextlib.contextmanager
def prefetched(batches: Batches, start: int = 0, workers: int = 0) -> Iterator[Iterator[Batch]]:
    with contextlib.ExitStack() as stack:
        if workers:
            batches = _Remote(len(batches), stack.enter_context(in_workers(batches, workers)))
        yield stack.enter_context(contextlib.closing(_stream(batches, start, workers)))


def _stream(batches: Batches, number: int, workers: int) -> Generator[Batch, None, None]:
    slow_in_a_row = _SLOW_READS if workers else 0
    # A thread that seeds the global generators would disturb the step's dropout, and be disturbed.
    stays = getattr(getattr(batches, "source", None), "seeds_generators", False)
    while number < len(batches) and (stays or slow_in_a_row < _SLOW_READS):
        started = time.perf_counter()
        batch, number = batches[number], number + 1
        slow_in_a_row = (slow_in_a_row + 1) * (time.perf_counter() - started > _WORTH_A_THREAD)
        yield batch
    if number < len(batches):
        grain, ahead = import_grain(), max(_AHEAD, 2 * workers)
        threads = grain.ReadOptions(num_threads=workers or 1, prefetch_buffer_size=ahead)
        stream = grain.MapDataset.source(_Guarded(batches))[number:].to_iter_dataset(threads)
        with contextlib.closing(iter(stream)) as reading:
            yield from map(_unguarded, reading)


@dataclass(frozen=True)
class _Remote:
    length: int
    workers: Workers

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, number: int) -> Batch:
        batch: Batch = self.workers.call("__getitem__", number)
        return batch


@dataclass(frozen=True)
class _Guarded:
    """Returns our own errors as values, because Grain would bury them in a traceback."""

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
