"""Feeds training and evaluation from any kind of source."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from twinstep.contracts.data import Batch, Data, Place, Source, Stream
from twinstep.contracts.hooks import HookedModel
from twinstep.contracts.model import Definition
from twinstep.data.batches import Share, TrainBatches, steps_per_epoch, weighted
from twinstep.data.loaders import indexed, streams
from twinstep.data.loaders.batching import Batching, Gather
from twinstep.data.loaders.indexed import Placed
from twinstep.data.loaders.loader import Loader
from twinstep.data.mixture.source import Mixed
from twinstep.data.prefetch import prefetched
from twinstep.errors import UsageError


class Feed:
    """Implements the `Stream` of the loop, given batches with their places."""

    place: Place

    def __init__(
        self, placed: Iterator[Placed], position: Callable[[], Any] = lambda: None
    ) -> None:
        self._placed, self.position = placed, position

    def __next__(self) -> Batch:
        batch, self.place = next(self._placed)
        return batch


@contextlib.contextmanager
def from_steps(batches: TrainBatches, start: int, workers: int) -> Iterator[Feed]:
    size = batches.share.batch_size
    places = _regular_places(start, size, steps_per_epoch(batches.source, size))
    with prefetched(batches, start, workers) as stream:
        yield Feed(zip(stream, places, strict=False))


def _regular_places(start: int, size: int, per_epoch: int | None) -> Iterator[Place]:
    for step in itertools.count(start):
        epoch, number = divmod(step, per_epoch) if per_epoch else (0, step)
        yield Place(epoch, number, number + 1 == per_epoch, size, step * size)


@contextlib.contextmanager
def from_sampler(
    loader: Loader, batching: Batching, start: int, workers: int, gather: Gather
) -> Iterator[Feed]:
    indexed.check_order(loader, batching, gather)
    with contextlib.closing(indexed.training_batches(loader, batching, start, workers)) as placed:
        yield Feed(placed)


def from_stream(stream: streams.JoinedStream, start: int) -> Feed:
    def epochs(step: int) -> Iterator[Placed]:
        while True:
            for placed in stream.epoch(step):
                step += 1
                yield placed

    return Feed(epochs(start), stream.position)


def repeating_first(feed: Stream, start: int, per_epoch: int | None) -> Feed:
    """Gives every step a copy of the feed's first batch. Epochs keep their length."""
    batch = next(feed)
    places = _regular_places(start, feed.place.size, per_epoch)
    return Feed((copy.deepcopy(batch), place) for place in places)


def needs_equal_shapes(source: Source | None, backend: str, ranks: int) -> bool:
    """Says whether JAX's processes each collate their own batch, and might differ in shape."""
    collates = isinstance(source, Loader) or (isinstance(source, Mixed) and bool(source.collation))
    return backend == "jax" and ranks > 1 and collates


def with_equal_shapes(feed: Stream, gather: Gather) -> Feed:
    def checked() -> Placed:
        batch = next(feed)
        require_equal_shapes(batch, gather)
        return batch, feed.place

    return Feed(iter(checked, None), feed.position)


def require_equal_shapes(batch: Batch, gather: Gather) -> None:
    first, *others = gather({name: column.shape for name, column in batch.items()})
    for name, shape in (entry for each in others for entry in each.items()):
        if shape != first.get(name):
            raise UsageError(
                f"The batch's {name!r} has the shape {first.get(name)} in one process and {shape} "
                "in another, and JAX needs them equal. Make the collate_fn pad to a fixed size."
            )


def batches_in_epoch(data: Data, batch_size: int) -> int | None:
    """Returns an epoch's number of steps, or None for data that does not say how long it is."""
    if isinstance(data.train, Loader):
        return data.train.steps_per_epoch(batch_size)
    return None if data.stream else steps_per_epoch(data.train, batch_size)


def batching_for(model: Definition, mode: str, share: Share, devices: int, seed: int) -> Batching:
    prepare = functools.partial(model.prepare, mode=mode)
    collate = model.collate if isinstance(model, HookedModel) else None
    return Batching(share, devices, seed, "train" if mode == "train" else "eval", prepare, collate)


def workers_for(source: Source, setting: int | None) -> int:
    if setting is None:
        return source.workers if isinstance(source, Loader) else 0
    return setting


def held_out(
    loader: Loader, batching: Batching, samples: int | None, workers: int, gather: Gather
) -> Iterator[tuple[Batch, np.ndarray]]:
    """Yields an epoch in its own order, and says of each global batch's rows which are real."""
    if not loader.is_stream:
        indexed.check_order(loader, batching, gather)
        for batch, place in indexed.evaluation_batches(loader, batching, samples, workers):
            yield batch, np.ones(place.size, bool)
        return
    # With no workers, the batches are the same however many there are in training.
    with streams.opened(loader, batching, 0, gather, samples) as stream:
        for batch, _ in stream.epoch(0):
            rows = np.arange(len(batch["weight"]))
            yield batch, np.concatenate([rows < size for size in stream.sizes])


def in_order(source: Source, size: int) -> Iterator[Batch]:
    """Yields the columns of all examples, unshuffled and unpadded, whatever the rank."""
    batching = Batching(Share(size), 1, 0, "eval", lambda batch, draws: batch)
    if isinstance(source, Loader):
        yield from (batch for batch, _ in held_out(source, batching, None, 0, lambda each: [each]))
        return
    for rows in np.split(np.arange(len(source)), range(size, len(source), size)):
        yield weighted(source.read(rows, batching.draws(0, rows)), rows >= 0)
