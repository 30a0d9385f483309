"""Spreads slow preparation over this machine's cores, and over the tasks of an array."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import cloudpickle
from threadpoolctl import threadpool_limits

from twinstep.data.workers import Worker
from twinstep.errors import RunError
from twinstep.host.cache import locked
from twinstep.host.parts import PartDone, current_part
from twinstep.host.tuning import cores_in_affinity

T = TypeVar("T")
R = TypeVar("R")

_SECONDS_ALONE = 0.2
"""Sets how long this process works alone. Work that ends sooner is not worth a worker's start."""


def usable_cores() -> int:
    """Counts the cores that the process's affinity, its SLURM job and its container allow it."""
    limits = [os.cpu_count() or 1, cores_in_affinity()]
    with contextlib.suppress(KeyError, ValueError):
        limits.append(int(os.environ["SLURM_CPUS_ON_NODE"]))
    with contextlib.suppress(OSError, ValueError):  # Without a quota, the first word is "max".
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        limits.append(-(-quota // period))
    return max(1, min(limits))


@contextlib.contextmanager
def own_share(folder: Path, items: Sequence[T], is_done: Callable[[T], bool]) -> Iterator[list[T]]:
    """Gives the items that this process must prepare, of those that are not done yet.

    Usually that is all of them, and the existing `folder` is locked meanwhile, so that one process
    works while the others wait. A task of a split `twinstep prepare` gets only its share, and ends
    after the block if any other item is still missing. Every process must list the same items in
    the same order, and an item's result must appear atomically.
    """
    part = current_part()
    with locked(folder, f"lock-{part.index}-of-{part.count}" if part else None):
        yield [each for each in (part.of(items) if part else items) if not is_done(each)]
    if part:
        part.split_something = True
        if not all(map(is_done, items)):
            raise PartDone


def on_all_cores(
    work: Callable[[T], R], items: Sequence[T], tick: Callable[[T], object] = lambda item: None
) -> list[R]:
    """Returns `work(item)` for each item, in order, and calls `tick(item)` when one is done.

    This process takes part, and starts a worker for each further core unless the work is soon over.
    So `work`, the items and the results must be picklable, and `work` must change nothing in
    memory that matters. Each process computes on one thread. The first error ends all the work.
    """
    crew = _Crew[T, R](items, tick)
    count = min(usable_cores(), len(items)) - 1
    pickled = cloudpickle.dumps(_Task(work)) if count > 0 else b""
    helpers = [threading.Thread(target=crew.help, args=[pickled]) for _ in range(count)]
    try:
        for each in helpers:
            each.start()
        with threadpool_limits(1):
            crew.take_items(work)
        crew.over.wait()
    finally:
        crew.dismiss()
        for each in helpers:
            each.join()
    if crew.error:
        raise crew.error
    return crew.results


class _Crew(Generic[T, R]):
    """Hands the next item to whichever process is idle. A thread here waits on each worker."""

    def __init__(self, items: Sequence[T], tick: Callable[[T], object]) -> None:
        self.results: list[Any] = [None] * len(items)
        self.error: Exception | None = None
        self.over, self._lock = threading.Event(), threading.Lock()
        self._waiting, self._unfinished, self._tick = deque(enumerate(items)), len(items), tick
        self._workers: list[Worker] = []
        if not items:
            self.over.set()

    def take_items(self, work: Callable[[T], R]) -> None:
        while not self.over.is_set():
            try:
                number, item = self._waiting.popleft()
            except IndexError:
                return
            self.results[number] = work(item)
            with self._lock:
                self._tick(item)
                self._unfinished -= 1
                if not self._unfinished:
                    self.over.set()

    def help(self, pickled: bytes) -> None:
        self.over.wait(_SECONDS_ALONE)
        try:
            with self._lock:
                if self.over.is_set() or not self._waiting:
                    return
                self._workers.append(worker := Worker((pickled, 0, 1)))
            _called(worker, "start")  # No item waits for a worker that is still importing.
            self.take_items(lambda item: _called(worker, "run", item))
        except Exception as error:
            with self._lock:
                if not self.over.is_set():
                    self.error = error
                    self.over.set()

    def dismiss(self) -> None:
        with self._lock:
            self.over.set()
        for worker in self._workers:
            worker.close()


@dataclass(frozen=True)
class _Task:
    work: Callable[[Any], Any]

    def start(self) -> list[Any]:
        threadpool_limits(1)
        return []

    def run(self, item: object) -> list[Any] | OSError:
        try:
            return [self.work(item)]
        except OSError as error:  # The caller words a full disk, whichever process meets it.
            return error


def _called(worker: Worker, method: str, *item: object) -> Any:
    try:
        return next(iter(worker.call(method, *item)), None)
    except RunError as error:
        if not isinstance(error.__context__, EOFError | OSError):
            raise
        what = f"prepared {str(item[0])[:300]}" if item else "started"
        raise RunError(
            f"A worker ended while it {what}. If it ran out of memory, give the command more of "
            "that or fewer cores. Repeating the command keeps what is done."
        ) from None
