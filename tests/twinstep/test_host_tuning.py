"""A process keeps freed memory and lets idle threads sleep, unless the user chose otherwise."""

import os
import resource
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from processes import in_a_new_process
from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.data import COLLATED, Collated
from twinstep.host import tuning


def check_heap(settings, is_kept, lengths=(), collated=False):
    def page_faults():
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        assert len(b"x" * 2**27) == 2**27
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    tuning.tune_process()
    tuning.keep_freed_memory(BackendConfig(**settings))
    watcher = tuning.ShapeWatcher()
    for batch in ({"tokens": np.zeros((2, length))} for length in lengths):
        watcher.note({COLLATED: (Collated((batch, ["a", "b"]), 2),)} if collated else batch)
    with ThreadPoolExecutor(1) as thread:
        first, second = (thread.submit(page_faults).result() for _ in range(2))
    assert (second < first / 10) == is_kept


@pytest.mark.skipif(sys.platform != "linux", reason="The settings are glibc's.")
@pytest.mark.parametrize(
    ("settings", "variable", "is_kept"),
    [
        ({}, "UNRELATED", True),
        ({}, "MALLOC_ARENA_MAX", False),
        ({"devices": 2, "sharding": "fsdp"}, "UNRELATED", False),
    ],
)
def test_a_large_block_is_kept_for_the_next_step(monkeypatch, settings, variable, is_kept):
    monkeypatch.setenv(variable, "4")
    in_a_new_process(check_heap, settings, is_kept)


@pytest.mark.skipif(sys.platform != "linux", reason="The settings are glibc's.")
@pytest.mark.parametrize(
    ("lengths", "collated", "is_kept"),
    [((4, 3, 4, 3), True, True), ((4, 3, 5), True, False), ((4, 3, 5), False, False)],
)
def test_nothing_is_kept_once_the_batches_vary_in_shape(lengths, collated, is_kept):
    in_a_new_process(check_heap, {}, is_kept, lengths, collated)


@pytest.mark.parametrize(
    ("chosen", "spins"),
    [({}, "10000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "active"}, None)],
)
def test_spinning_is_limited(monkeypatch, chosen, spins):
    monkeypatch.setattr(os, "environ", dict(chosen))
    tuning.tune_process()
    assert os.environ.get("GOMP_SPINCOUNT") == spins
