"""Reads batches ahead of the step that needs them, with Grain."""

import contextlib
import functools
import os
import signal
from collections.abc import Iterator
from dataclasses import dataclass

from twinstep.data.batches import EvalBatches, TrainBatches
from twinstep.data.dataset import Batch
from twinstep.data.order import import_grain
from twinstep.errors import UsageError
from twinstep.launch.signals import STOP_SIGNALS, die_with_parent

_AHEAD = 4


@contextlib.contextmanager
def prefetched(
    batches: TrainBatches | EvalBatches, start: int = 0, workers: int = 0
) -> Iterator[Iterator[Batch]]:
    grain = import_grain()
    threads = grain.ReadOptions(num_threads=1, prefetch_buffer_size=1 if workers else _AHEAD)
    stream = grain.MapDataset.source(_Guarded(batches))[start:].to_iter_dataset(threads)
    if workers:
        options = grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=2)
        stream = stream.mp_prefetch(options, functools.partial(_start_worker, os.getpid()))
    with contextlib.closing(iter(stream)) as iterator:
        yield map(_unguarded, iterator)


@dataclass(frozen=True)
class _Guarded:
    """Carries a message about bad input past Grain, which would bury it in a traceback."""

    batches: TrainBatches | EvalBatches

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, number: int) -> Batch | str:
        try:
            return self.batches[number]
        except UsageError as error:
            return str(error)


def _unguarded(batch: Batch | str) -> Batch:
    if isinstance(batch, str):
        raise UsageError(batch)
    return batch


def _start_worker(rank_pid: int, index: int, count: int) -> None:
    # SLURM and the terminal signal every process, but the rank needs its workers until it saves.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    die_with_parent(rank_pid)
