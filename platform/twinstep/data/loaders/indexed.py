"""Reads one rank's share of the batches of a dataset with random access."""

import contextlib
import itertools
import time
import warnings
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from twinstep.contracts.data import Batch, Collated, Place
from twinstep.data.batches import weighted
from twinstep.data.collation import digest
from twinstep.data.loaders.batching import Batching, Gather, of_collated
from twinstep.data.loaders.loader import Loader
from twinstep.data.loaders.sampling import Turn
from twinstep.data.workers import in_workers
from twinstep.errors import UsageError

Placed = tuple[Batch, Place]

_WORTH_WORKERS = 10.0
"""Sets the seconds of reading after which an evaluation starts workers, which takes seconds too."""


@dataclass(frozen=True)
class BatchReader:
    loader: Loader
    batching: Batching

    def enter_worker(self, number: int, count: int) -> None:
        self.loader.enter_worker(number, count, self.batching.seed)

    def read(self, step: int, turn: Turn) -> Placed:
        (keys, place), batching = turn, self.batching
        if batching.purpose == "train" and hasattr(self.loader.dataset, "set_epoch"):
            self.loader.dataset.set_epoch(place.epoch)
        if batching.collate:
            return of_collated([self._part(step, turn, rows) for rows in self._parts(place)]), place
        rows = replace(batching.share, batch_size=batching.padded(place.size)).rows
        draws = batching.draws(step, place.before + rows % place.size)
        batch = self.loader.collated([keys[row % place.size] for row in rows], draws)
        return weighted(batching.prepare(batch, draws), rows < place.size), place

    def _parts(self, place: Place) -> list[np.ndarray]:
        """Returns this rank's rows of each micro-batch. A partial batch has fewer of those."""
        share = self.batching.share
        needed = -(-place.size * share.microbatches // share.batch_size)
        parts = np.array_split(np.arange(place.size), min(needed, share.microbatches, place.size))
        return [np.array_split(part, share.ranks)[share.rank] for part in parts]

    def _part(self, step: int, turn: Turn, rows: np.ndarray) -> Collated:
        assert self.batching.collate
        read = rows if len(rows) else np.arange(1)
        keys, draws = (
            [turn[0][row] for row in read],
            self.batching.draws(step, turn[1].before + read),
        )
        return Collated(self.loader.collated(keys, draws, self.batching.collate), len(rows))


def training_batches(
    loader: Loader, batching: Batching, start: int, workers: int
) -> Generator[Placed, None, None]:
    turns = loader.order.batches(loader.dataset, batching.share.batch_size, batching.seed, start)
    return _read(BatchReader(loader, batching), enumerate(turns, start), workers)


def evaluation_batches(
    loader: Loader, batching: Batching, samples: int | None, workers: int
) -> Generator[Placed, None, None]:
    """Yields the first epoch in the loader's own order, as far as `samples` examples."""
    reader, waited = BatchReader(loader, batching), 0.0
    tasks = enumerate(_first_epoch(loader, batching, samples))
    for task in tasks:
        started = time.perf_counter()
        placed = reader.read(*task)
        waited += time.perf_counter() - started
        yield placed
        if workers and waited > _WORTH_WORKERS:
            yield from _read(reader, tasks, workers)


def _first_epoch(loader: Loader, batching: Batching, samples: int | None) -> Iterator[Turn]:
    for keys, place in loader.order.batches(loader.dataset, batching.share.batch_size, seed=0):
        kept = keys[: samples and samples - place.before]
        last = place.last or place.before + len(kept) == samples
        yield kept, replace(place, size=len(kept), last=last)
        if last:
            return


def _read(
    reader: BatchReader, tasks: Iterator[tuple[int, Turn]], workers: int
) -> Generator[Placed, None, None]:
    if not workers:
        yield from itertools.starmap(reader.read, tasks)
        return
    with contextlib.ExitStack() as stack:
        threads = ThreadPoolExecutor(workers)
        stack.callback(threads.shutdown, cancel_futures=True)  # It waits until the workers end.
        remote = stack.enter_context(in_workers(reader, workers))
        ahead: deque[Future[Placed]] = deque()
        for task in tasks:
            ahead.append(threads.submit(remote.call, "read", *task))
            if len(ahead) > 2 * workers:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def check_order(loader: Loader, batching: Batching, gather: Gather) -> None:
    """Checks that the seed decides the sampler's first batches, and does so alike on all ranks."""
    size, seed = batching.share.batch_size, batching.seed
    walks = (loader.order.batches(loader.dataset, size, seed) for _ in range(2))
    first, second = (digest([keys for keys, _ in itertools.islice(w, 4)]) for w in walks)
    advice = "It should draw from a seeded or a global generator"
    if len(set(gather(first))) > 1:
        raise UsageError(
            f"The sampler gives each rank other examples. {advice}, and give the batches of a "
            "run on one device. Twinstep splits them."
        )
    if first != second:
        warnings.warn(
            f"The sampler's order is not repeatable, so neither is this run. {advice}.",
            stacklevel=1,
        )
