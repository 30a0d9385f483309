"""Feeds training from data that keeps a position of its own: streamed shards, or a mixture.

The rank takes each step's keys in order, a few steps ahead. Any thread or worker may then turn them
into a batch, so the number of workers changes nothing.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from twinstep.contracts.data import Batch, Place, Reading, Streamed
from twinstep.data.batches import TrainBatches
from twinstep.data.loaders.batching import Gather
from twinstep.data.shuffling import import_grain
from twinstep.data.workers import in_workers
from twinstep.errors import RunError, UsageError

_AHEAD = 4


@dataclass(frozen=True)
class StreamedBatches(TrainBatches):
    """Gives a batch that is typical of a step: the stream's first, in that step's phase."""

    stream: Streamed
    phase_at: Callable[[int], str]

    def __getitem__(self, step: int) -> Batch:
        with contextlib.closing(self.reading(None)) as reading:
            return self.read(step, reading.take(step, self.phase_at(step), self.every_row))

    @property
    def every_row(self) -> np.ndarray:
        return np.ones(self.share.batch_size, bool)

    def reading(self, position: Any) -> Reading:
        return self.stream.reading(self.share.rows, self.share.batch_size, self.seed, position)


class _Upcoming(NamedTuple):
    phase: str
    batch: Callable[[], Batch]
    position: Any


@contextlib.contextmanager
def streamed(
    batches: StreamedBatches,
    start: int,
    position: Any,
    workers: int,
    gather: Gather,
    is_logged: Callable[[int], bool],
) -> Iterator["StreamedFeed"]:
    """Yields the feed from step `start`. It has new counts after the steps that are logged."""
    import_grain()  # Hiding JAX from it is safe only while no other thread runs.
    decoder = TrainBatches(batches.source, batches.prepare, batches.share, batches.seed, 0)
    with contextlib.ExitStack() as stack:
        threads = ThreadPoolExecutor(workers or 1)
        stack.callback(threads.shutdown, cancel_futures=True)  # It waits until the workers end.
        read: Callable[..., Batch] = decoder.read
        if workers:
            read = functools.partial(stack.enter_context(in_workers(decoder, workers)).call, "read")

        def begin(step: int, keys: Any) -> Callable[[], Batch]:
            # A thread that seeds the global generators would disturb the step's dropout.
            if not workers and getattr(batches.source, "seeds_generators", False):
                return functools.partial(read, step, keys)
            return threads.submit(read, step, keys).result

        ahead = max(_AHEAD, 2 * workers)
        feed = StreamedFeed(batches, start, position, begin, ahead, gather, is_logged)
        yield stack.enter_context(contextlib.closing(feed))


class StreamedFeed:
    place: Place

    def __init__(
        self,
        batches: StreamedBatches,
        step: int,
        position: Any,
        begin: Callable[[int, Any], Callable[[], Batch]],
        ahead: int,
        gather: Gather,
        is_logged: Callable[[int], bool],
    ) -> None:
        self._batches, self._step, self._begin, self._ahead = batches, step, begin, ahead
        self._gather, self._is_logged = gather, is_logged
        self._reading = batches.reading(position)
        self._consumed = self._reading.position()
        self._upcoming: deque[_Upcoming] = deque()
        self._failure: Exception | None = None

    def __next__(self) -> Batch:
        batches, step = self._batches, self._step
        if self._upcoming and self._upcoming[0].phase != batches.phase_at(step):
            self._go_back()  # A decision has ended the phase that was read ahead for.
        self._read_ahead()
        if not self._upcoming:
            raise self._failure or StopIteration
        upcoming = self._upcoming.popleft()
        batch, self._consumed, self._step = upcoming.batch(), upcoming.position, step + 1
        counts = batches.stream.counts(self.position()) if self._is_logged(step + 1) else {}
        size = batches.share.batch_size
        self.place = Place(0, step, False, size, step * size, counts)
        return batch

    def position(self) -> Any:
        return self._batches.stream.merged(self._gather(self._consumed))

    def close(self) -> None:
        self._reading.close()

    def _go_back(self) -> None:
        self._reading.close()
        self._reading, self._failure = self._batches.reading(self._consumed), None
        self._upcoming.clear()

    def _read_ahead(self) -> None:
        batches = self._batches
        stop = self._step if self._failure else min(self._step + self._ahead, batches.steps)
        for step in range(self._step + len(self._upcoming), stop):
            phase = batches.phase_at(step)
            try:
                keys = self._reading.take(step, phase, batches.every_row)
            except (UsageError, RunError) as error:  # It is raised at the step that it belongs to.
                self._failure = error
                return
            batch = self._begin(step, keys)
            self._upcoming.append(_Upcoming(phase, batch, self._reading.position()))
