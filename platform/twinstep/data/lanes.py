"""Streams shards in lanes, whose order follows from the seed and from nothing about the layout.

The shards form one endless sequence, which is shuffled anew in each epoch, and the lanes take turns
at it. A lane reads its shards from start to end, and shuffles them one window at a time. Each row
of the global batch belongs to one lane, so a rank reads only the lanes of its own rows.
"""

import functools
import math
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from twinstep import terminal
from twinstep.data.shuffling import shuffled
from twinstep.errors import UsageError

_THREADS = 16
_MOST_BARREN = 1000
_FEW_SHARDS = 3
_MOST_UNREAD = 0.1
"""Limits the share of the data that an epoch may miss without a warning."""


class Window(NamedTuple):
    """Holds the samples of a stretch of one shard."""

    start: int
    samples: Sequence[Any]
    size: int = 0
    """Counts its bytes, which add up to the shard's size."""
    no_picture: Sequence[str] = ()
    """Names the keys that gave no sample."""
    left_out: int = 0
    """Counts the samples that were dropped because they repeat held-out ones."""
    damage: str | None = None
    """Says, as a sentence, why the rest of the shard cannot be read."""


class ShardReader(Protocol):
    """Reads the shards of one file format from start to end, for `Lanes`."""

    @property
    def sizes(self) -> Sequence[int]:
        """Returns each shard's size in bytes."""

    @property
    def window_bytes(self) -> int:
        """Returns how many bytes of a shard are shuffled at a time."""

    def __len__(self) -> int:
        """Returns the number of shards."""

    def windows(
        self, shard: int, start: int, closing: threading.Event
    ) -> Generator[Window, None, None]:
        """Yields a shard's windows, from the one at the offset `start` on, and at least one."""


class Cursor(NamedTuple):
    """Marks a lane's position, and counts what it has passed over up to the end of its window."""

    turn: int = 0
    """Counts the shards that the lane has finished."""
    start: int = 0
    taken: int = 0
    damaged: int = 0
    left_out: int = 0
    no_picture: int = 0
    used: float = 0.0
    """Counts the bytes that were trained on, with an equal share of a window for each sample."""


@dataclass(frozen=True)
class Lanes:
    """Streams a set of shards in an order that no layout changes. It is a `Data.stream`."""

    shards: ShardReader
    digest: str
    """Identifies the shards and their windows, in which a position has its meaning."""
    most: int
    skip_damaged: bool

    is_indexed = False

    @property
    def description(self) -> str:
        return f"a stream of {len(self.shards):,} shard(s)"

    @functools.cached_property
    def size(self) -> int:
        return sum(self.shards.sizes)

    def count_for(self, batch_size: int) -> int:
        """Returns the number of lanes. It divides the batch, so that all lanes keep one pace."""
        most = min(self.most, len(self.shards), batch_size)
        return next(count for count in range(most, 0, -1) if batch_size % count == 0)

    def reading(self, rows: np.ndarray, batch_size: int, seed: int, position: Any) -> "LaneReading":
        return LaneReading(self, rows, batch_size, seed, position)

    def merged(self, positions: Sequence[Any]) -> Any:
        cursors = {lane: each for own in positions for lane, each in own["cursors"].items()}
        return positions[0] | {"cursors": cursors}

    def counts(self, position: Any) -> dict[str, float]:
        cursors = [Cursor(*each) for each in position["cursors"].values()]
        counts = {
            "shards": sum(each.turn for each in cursors),
            "epoch": math.fsum(each.used for each in cursors) / self.size,
            "keys_without_picture": sum(each.no_picture for each in cursors),
        }
        if self.skip_damaged:
            counts["damaged_shards"] = sum(each.damaged for each in cursors)
        return counts | {"held_out_repeats": sum(each.left_out for each in cursors)}


class LaneReading:
    def __init__(
        self, lanes: Lanes, rows: np.ndarray, batch_size: int, seed: int, position: Any
    ) -> None:
        count = lanes.count_for(batch_size)
        self._rows, self._width = rows, batch_size // count
        self._identity = {"shards": lanes.digest, "lanes": count}
        if position and any(position.get(key) != each for key, each in self._identity.items()):
            terminal.warn("The shards or the lanes have changed, so their stream begins again.")
            position = None
        saved = position["cursors"] if position else {}
        self._closing, self._threads = threading.Event(), ThreadPoolExecutor(_THREADS)
        shared = lanes, count, seed, self._threads, self._closing
        self._lanes = {
            number: _Lane(number, Cursor(*saved.get(str(number), ())), *shared)
            for number in np.unique(rows // self._width).tolist()
        }
        if rows[0] == 0:
            self._warn_of_few_lanes(lanes, count, batch_size)
            _warn_of_poor_order(lanes, count)

    def _warn_of_few_lanes(self, lanes: Lanes, count: int, batch_size: int) -> None:
        if 4 * count <= (most := min(lanes.most, len(lanes.shards), batch_size)):
            terminal.warn(
                f"The lanes must divide the batch, so schedule.batch_size={batch_size} draws on "
                f"{count} shard(s) at a time, and not on {most}. A rounder size would mix better."
            )
        elif (
            times := len(self._lanes) * self._width / len(self._rows)
        ) >= 2 and count == lanes.most:
            terminal.warn(
                f"The ranks share {count} lanes, so each shard is read {times:.0f} times over. A "
                f"new run with dataset.lanes={round(count * times)} would read it once."
            )

    def take(self, step: int, phase: str, wanted: np.ndarray) -> np.ndarray:
        for lane in self._lanes.values():
            lane.read_ahead()
        samples = np.empty(len(wanted), object)
        for number, lane in self._lanes.items():
            first = number * self._width
            for row in first + np.flatnonzero(wanted[first : first + self._width]):
                samples[row] = lane.take()
        return samples[self._rows[wanted[self._rows]]]

    def position(self) -> Any:
        return self._identity | {"cursors": {str(n): e.cursor for n, e in self._lanes.items()}}

    def close(self) -> None:
        self._closing.set()
        self._threads.shutdown(cancel_futures=True)
        for lane in self._lanes.values():
            lane.windows.close()


class _Lane:
    def __init__(
        self,
        number: int,
        cursor: Cursor,
        lanes: Lanes,
        count: int,
        seed: int,
        threads: ThreadPoolExecutor,
        closing: threading.Event,
    ) -> None:
        self._number, self._lanes, self._count, self._seed = number, lanes, count, seed
        self._threads, self.cursor = threads, cursor
        self.windows = self._windows(cursor.turn, cursor.start, closing)
        self._next: Future[tuple[int, Window]] | None = None
        self._samples: list[Any] | None = None
        self._bytes_each = 0.0

    def read_ahead(self) -> Future[tuple[int, Window]]:
        self._next = self._next or self._threads.submit(self.windows.__next__)
        return self._next

    def take(self) -> Any:
        since = self.cursor.turn
        while self._samples is None or self.cursor.taken >= len(self._samples):
            self._enter_next_window()
            if self.cursor.turn - since > _MOST_BARREN:
                raise UsageError(
                    f"{_MOST_BARREN:,} shards in a row had no sample to train on. Check the data."
                )
        at = self.cursor
        self.cursor = at._replace(taken=at.taken + 1, used=at.used + self._bytes_each)
        return self._samples[at.taken]

    def _enter_next_window(self) -> None:
        (turn, window), self._next, at = self.read_ahead().result(), None, self.cursor
        self.read_ahead()
        if self._samples is not None or not at.taken:  # Otherwise it was counted before the save.
            if window.damage:
                report_damage(window.damage, self._lanes.skip_damaged)
            damaged, left_out = at.damaged + bool(window.damage), at.left_out + window.left_out
            no_picture = at.no_picture + len(window.no_picture)
            used = at.used + (0 if window.samples else window.size)
            self.cursor = Cursor(turn, window.start, 0, damaged, left_out, no_picture, used)
        size, place = len(window.samples), (self._number, turn, window.start)
        order = shuffled(np.arange(size), size, self._seed, "window", *place)
        self._samples = [window.samples[each] for each in order]
        self._bytes_each = window.size / (size or 1)

    def _windows(
        self, turn: int, start: int, closing: threading.Event
    ) -> Generator[tuple[int, Window], None, None]:
        shards = self._lanes.shards
        while True:
            epoch, place = divmod(turn * self._count + self._number, len(shards))
            (shard,) = shuffled(np.array([place]), len(shards), self._seed, "shards", epoch)
            for window in shards.windows(int(shard), start, closing):
                yield turn, window
            turn, start = turn + 1, 0


def _warn_of_poor_order(lanes: Lanes, count: int) -> None:
    sizes, window = np.array(lanes.shards.sizes), lanes.shards.window_bytes
    # In an epoch, a lane gets through only its own share of the bytes.
    unread = np.maximum(sizes - lanes.size / count, 0).sum() / lanes.size
    if unread > _MOST_UNREAD:
        terminal.warn(
            f"The shards have from {sizes.min():,} to {sizes.max():,} bytes, so with {count} lanes "
            f"the first epoch misses at least {unread:.0%} of the data and repeats small shards. "
            f"Use shards of one size, dataset.lanes={lanes.size // sizes.max()} or "
            "dataset.stream=false."
        )
    if len(sizes) <= _FEW_SHARDS and sizes.max() > 2 * window:
        terminal.warn(
            f"The stream has only {len(sizes)} shard(s) and shuffles {window / 2**20:,.0f} MiB of "
            f"up to {sizes.max() / 2**20:,.0f} MiB at a time, so samples come nearly in the files' "
            "order. Add dataset.stream=false, or raise dataset.shuffle_mb."
        )


def report_damage(damage: str, skip: bool) -> None:
    """Raises `UsageError` with a sentence about a damaged shard, or with `skip` only warns."""
    if not skip:
        raise UsageError(
            f"{damage} Fetch it again or remove it, or add dataset.skip_damaged=true to use what "
            "can be read of such shards, and to count them."
        )
    terminal.warn(f"{damage} The rest of it is skipped.")
