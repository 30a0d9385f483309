"""A process keeps freed memory and lets idle threads sleep, unless the user chose otherwise."""

import ctypes
import os
import resource
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from processes import in_a_new_process
from twinstep.contracts.backend_config import BackendConfig
from twinstep.host import tuning
from twinstep.host.holes import Plugs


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
        guard.stepped(compilations=0)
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


def check_plugs():
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    plugs, holes = Plugs(), set([libc.malloc(3000) for _ in range(2000)][::2])
    for each in holes:
        libc.free(each)
    plugs.insert()
    assert not any(libc.malloc(3000) in holes for _ in range(100))
    plugs.remove()
    assert sum(libc.malloc(3000) in holes for _ in range(1000)) > 500


@pytest.mark.skipif(sys.platform != "linux", reason="The heap is glibc's.")
def test_the_heaps_holes_are_plugged_and_opened_again():
    in_a_new_process(check_plugs)


@pytest.mark.parametrize(
    ("chosen", "spins"),
    [({}, "10000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "active"}, None)],
)
def test_spinning_is_limited(monkeypatch, chosen, spins):
    monkeypatch.setattr(os, "environ", dict(chosen))
    tuning.tune_process()
    assert os.environ.get("GOMP_SPINCOUNT") == spins
