"""Joins the readers of an iterable dataset into one rank's batches, and keeps their position.

The ranks agree at every step on who has examples left. One that has none trains on a filler of no
weight, so that no rank waits for another and every example is used once in an epoch.
"""

import contextlib
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from pydantic import BaseModel

from twinstep import terminal
from twinstep.contracts.data import Batch, Place
from twinstep.data.batches import weighted
from twinstep.data.loaders.batching import Batching, Gather, of_collated
from twinstep.data.loaders.loader import Loader
from twinstep.data.loaders.stream_reader import Block, Cursor, Part, StreamReader
from twinstep.data.workers import Worker, in_workers
from twinstep.errors import UsageError

_AHEAD, _STARVED_STEPS = 2, 4


class Position(BaseModel):
    """Holds what a rank has consumed. Whatever was read ahead is read again."""

    layout: tuple[int, int, int]
    """Holds the numbers of ranks and of readers in each, and the batch size."""
    divides_itself: bool
    epoch: int = 0
    number: int = 0
    before: int = 0
    turn: int = 0
    """Says which of the rank's readers comes next."""
    cursors: dict[int, Cursor] = {}


class _Local:
    """Reads in this thread, since the dataset may use the global generators."""

    def __init__(self, reader: StreamReader) -> None:
        self._reader = reader

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._reader, method)(*arguments)

    def blocks(self, *start: Any) -> Iterator[Block]:
        self._reader.start(*start)
        return iter(self._reader.next_block, None)


class _Remote:
    """Keeps a worker a few blocks ahead."""

    def __init__(self, worker: Worker, thread: ThreadPoolExecutor) -> None:
        self._worker, self._thread = worker, thread

    def _submit(self, method: str, *arguments: Any) -> Future[Any]:
        return self._thread.submit(self._worker.call, method, *arguments)

    def call(self, method: str, *arguments: Any) -> Any:
        return self._submit(method, *arguments).result()

    def blocks(self, *start: Any) -> Iterator[Block]:
        started = self._submit("start", *start)
        ahead: deque[Future[Any]] = deque(self._submit("next_block") for _ in range(_AHEAD))

        def following() -> Any:
            started.result()
            ahead.append(self._submit("next_block"))
            return ahead.popleft().result()

        return iter(following, None)


@contextlib.contextmanager
def opened(
    loader: Loader, batching: Batching, workers: int, gather: Gather, samples: int | None = None
) -> Iterator["JoinedStream"]:
    reader = StreamReader(loader, batching, samples)
    with contextlib.ExitStack() as stack:
        threads = [ThreadPoolExecutor(1) for _ in range(workers)]
        for thread in threads:
            stack.callback(thread.shutdown, cancel_futures=True)  # It waits until the workers end.
        members = stack.enter_context(in_workers(reader, workers)).members if workers else []
        remote = list(map(_Remote, members, threads))
        yield JoinedStream(loader, batching, remote or [_Local(reader)], gather)


class JoinedStream:
    def __init__(
        self,
        loader: Loader,
        batching: Batching,
        readers: Sequence[_Local | _Remote],
        gather: Gather,
    ) -> None:
        self._loader, self._batching, self._gather = loader, batching, gather
        self._readers = readers
        share, count = batching.share, len(readers)
        by_worker = by_rank = False
        if count * share.ranks > 1:
            probes = gather(readers[0].call("probe"))
            by_worker = any(first != second for first, second in probes)
            by_rank = any(each != probes[0] for each in probes)
        if by_worker and not by_rank and share.ranks > 1:
            # A dataset with fewer shards than there are ranks is divided by skipping instead.
            first = Part(share.rank, count * share.ranks)
            by_worker = all(gather(readers[0].call("has_examples", first)))
        self._filler: Block = readers[0].call("filler") if share.ranks > 1 else Block([])
        rank, ranks = (0, 1) if by_rank else (share.rank, share.ranks)
        self._parts = [Part(n * ranks + rank, count * ranks, by_worker) for n in range(count)]
        layout = share.ranks, count, share.batch_size
        self._at = Position(layout=layout, divides_itself=by_worker or by_rank)
        self.sizes: list[int] = []
        """Counts each rank's real examples in the batch that was yielded last."""

    def position(self) -> list[Any]:
        return self._gather(self._at.model_dump(mode="json"))

    def resume(self, positions: list[Any], accept_changes: bool) -> None:
        """Goes to the position that the ranks of an earlier attempt saved."""
        now, then = self._at, Position(**positions[self._batching.share.rank % len(positions)])
        if then.layout == now.layout:
            self._at = then
            return
        now.epoch, now.before = then.epoch, then.before
        if not (then.divides_itself or now.divides_itself) and then.layout[2] == now.layout[2]:
            now.number, now.turn = then.number, then.number % len(self._readers)
            now.cursors = dict.fromkeys(
                range(len(self._readers)), Cursor(then.number * now.layout[2])
            )
        elif then.number:
            ranks, readers, size = then.layout
            had = f"{ranks} process(es), {readers} worker(s) in each, and the batch size {size}"
            if not accept_changes:
                raise UsageError(
                    f"The stream's position holds only for {had}. Continue with those, or begin "
                    "its epoch again with run.dir=RUN run.accept_changes=true."
                )
            terminal.warn(f"The stream's position was for {had}, so its epoch begins again.")

    def epoch(self, step: int) -> Iterator[tuple[Batch, Place]]:
        """Yields the rest of the present epoch. Its first batch is that of step `step`."""
        at, blocks = self._at, self._blocks()
        goes_on = all if self._loader.order.drop_last else any
        upcoming = next(blocks, None)
        if not goes_on(self._gather(upcoming is not None)):
            raise UsageError(
                f"{type(self._loader.dataset).__name__} gives no whole batch in epoch {at.epoch}. "
                "Its __iter__ must begin anew each time, with examples for every rank."
            )
        last, starved = False, 0
        while not last:
            current, upcoming = upcoming, next(blocks, None)
            block = current[1] if current else self._filler
            known = self._gather([block.size, len(block.parts), upcoming is not None])
            self.sizes, parts, more = (list(each) for each in zip(*known, strict=True))
            last = not goes_on(more)
            if (starved := starved + (0 in self.sizes)) == _STARVED_STEPS:
                self._warn_of_starving()
            place = Place(at.epoch, at.number, last, sum(self.sizes), at.before)
            at.number, at.before = at.number + 1, at.before + place.size
            if current:
                at.turn, at.cursors[current[0]] = current[0] + 1, block.cursor
            if last:
                at.epoch, at.number, at.turn, at.cursors = at.epoch + 1, 0, 0, {}
            yield self._batch(block, max(parts), step, place), place
            step += 1

    def _warn_of_starving(self) -> None:
        if self._batching.purpose == "train":
            warnings.warn(
                "The stream's parts differ in length, so some ranks have run out and the batches "
                "are smaller until the epoch ends. Use more shards, or drop_last.",
                stacklevel=1,
            )

    def _blocks(self) -> Iterator[tuple[int, Block]]:
        """Takes a block from each reader in turn, until all have run out."""
        at = self._at
        waiting = deque(
            (number, reader.blocks(part, at.epoch, at.cursors.get(number, Cursor())))
            for number, (reader, part) in enumerate(zip(self._readers, self._parts, strict=True))
        )
        waiting.rotate(-at.turn)
        while waiting:
            number, blocks = waiting.popleft()
            if block := next(blocks, None):
                waiting.append((number, blocks))
                yield number, block

    def _batch(self, block: Block, parts: int, step: int, place: Place) -> Batch:
        batching, share = self._batching, self._batching.share
        if batching.collate:
            return of_collated(block.parts + self._filler.parts * (parts - len(block.parts)))
        size = share.batch_size // share.ranks if share.ranks > 1 else batching.padded(block.size)
        rows = np.arange(size)
        draws = batching.draws(step, place.before + sum(self.sizes[: share.rank]) + rows)
        return weighted(batching.prepare(block.parts[0].content, draws), rows < block.size)
