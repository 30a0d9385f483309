"""A process keeps freed memory and lets idle threads sleep, unless the user chose otherwise."""

import os
import resource
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from processes import in_a_new_process
from twinstep.contracts.backend_config import BackendConfig
from twinstep.host import tuning


def check_heap(settings, is_kept, growing_steps=0, excused=False):
    def page_faults():
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        assert len(b"x" * 2**27) == 2**27
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    tuning.tune_process()
    tuning.keep_freed_memory(BackendConfig(**settings))
    guard, held = tuning.HeapGuard(), []
    for _ in range(growing_steps):
        held.append(b"x" * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 // 5))
        if excused:
            guard.excuse()
        guard.stepped()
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
    ("steps", "excused", "is_kept"), [(3, False, True), (7, False, False), (7, True, True)]
)
def test_nothing_is_kept_if_ordinary_steps_go_on_growing(steps, excused, is_kept):
    in_a_new_process(check_heap, {}, is_kept, steps, excused)


@pytest.mark.parametrize(
    ("chosen", "spins"),
    [({}, "10000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "active"}, None)],
)
def test_spinning_is_limited(monkeypatch, chosen, spins):
    monkeypatch.setattr(os, "environ", dict(chosen))
    tuning.tune_process()
    assert os.environ.get("GOMP_SPINCOUNT") == spins
