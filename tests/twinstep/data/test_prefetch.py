"""Workers change the speed and nothing else."""

import os
import signal
import sys
import threading

import numpy as np
import psutil
import pytest

from pictures import noise_folder
from twinstep import UsageError
from twinstep.data.batches import Share, TrainBatches
from twinstep.data.images.folder import ImageFolder
from twinstep.data.in_memory import Arrays
from twinstep.data.prefetch import prefetched
from twinstep.errors import RunError


def numbers(prepare):
    return TrainBatches(Arrays({"n": np.arange(8)}), prepare, Share(2), 0, 12)


def test_workers_give_the_same_batches_from_any_step(root):
    def prepare(batch, draws):
        return batch | {"view": batch["image"][:, ::-1], "none": np.zeros((8, 0))}

    source = ImageFolder(root=str(noise_folder(root)), image_size=128).open().train
    batches = TrainBatches(source, prepare, Share(8), 0, 9)
    with prefetched(batches, start=2, workers=2) as stream:
        np.testing.assert_equal(list(stream), [batches[step] for step in range(2, 9)])


def test_workers_outlast_signals_import_no_framework_and_end_with_the_stream():
    def prepare(batch, draws):
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2):
            os.kill(os.getpid(), number)
        heavy = bool({"jax", "torch"} & sys.modules.keys())
        return {"pid": np.full(2, os.getpid()), "heavy": np.full(2, heavy)}

    with prefetched(numbers(prepare), workers=2) as stream:
        batches = [next(stream) for _ in range(4)]
    pids = {int(batch["pid"][0]) for batch in batches}
    assert len(pids) == 2 and not any(map(psutil.pid_exists, pids))
    assert not any(batch["heavy"].any() for batch in batches)


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        ("usage", UsageError, "^bad.png is damaged$"),
        ("bug", RuntimeError, "(?s)KeyError in a loader worker: 'typo'.*in prepare"),
        ("kill", RunError, "worker was killed, perhaps for memory.*dataset.workers"),
    ],
)
def test_a_failure_arrives_at_its_own_step(fault, kind, message):
    def prepare(batch, draws):
        if draws.step < 3:
            return batch
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise UsageError("bad.png is damaged") if fault == "usage" else KeyError("typo")

    with prefetched(numbers(prepare), workers=1) as stream:
        for _ in range(3):
            next(stream)
        with pytest.raises(kind, match=message):
            next(stream)


def test_what_cannot_be_pickled_is_explained():
    lock = threading.Lock()
    stream = prefetched(numbers(lambda batch, draws: lock and batch), workers=1)
    with pytest.raises(UsageError, match=r"dataset\.workers=0"), stream:
        pass
