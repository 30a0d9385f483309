"""A process keeps freed memory and lets idle threads sleep, unless the user chose otherwise."""

import ctypes
import os
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from processes import in_a_new_process
from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.ranks import World
from twinstep.host import tuning


def check_heap(settings, is_kept, growing_steps=0, excused=False):
    def page_faults():
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        assert len(b"x" * 2**27) == 2**27
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    tuning.keep_freed_memory(BackendConfig(**settings))
    guard, held = tuning.HeapGuard(), []
    for _ in range(growing_steps):
        held.append(b"x" * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 // 5))
        if excused:
            guard.excuse()
        guard.stepped(compilations=0)
    first, second = page_faults(), page_faults()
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


def check_jax_step():
    import jax

    from twinstep_jax.backend import connect

    def page_faults():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        program(column).block_until_ready()
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    connect(BackendConfig(accelerator="cpu"), World())
    column = jax.numpy.ones((6000, 1))
    program = jax.jit(lambda x: jax.numpy.sin(x - x.T) @ jax.numpy.tile(x, 2))
    program = program.lower(column).compile()
    assert program.memory_analysis().temp_size_in_bytes > 2**27
    # A new heap can take a few calls to settle, as small blocks are cut from the freed one.
    first, *later = (page_faults() for _ in range(16))
    assert min(later) < first / 10


@pytest.mark.skipif(sys.platform != "linux", reason="The settings are glibc's.")
def test_a_jax_programs_working_memory_is_kept():
    in_a_new_process(check_jax_step)


def check_heaps_of_threads(threads=24):
    from twinstep_jax.backend import connect

    def heap(_):
        everyone.wait()
        return malloc(2**12) >> 26  # A thread's heap is a block of 64 MB, aligned to its size.

    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    connect(BackendConfig(accelerator="cpu"), World())
    malloc, everyone = ctypes.CDLL(None).malloc, threading.Barrier(threads)
    malloc.restype = ctypes.c_void_p
    with ThreadPoolExecutor(threads) as pool:
        assert len(set(pool.map(heap, range(threads)))) == threads


@pytest.mark.skipif(sys.platform != "linux", reason="The settings are glibc's.")
def test_jaxs_threads_share_no_heap_on_few_cores():
    in_a_new_process(check_heaps_of_threads)


@pytest.mark.parametrize(
    ("chosen", "spins"),
    [({}, "10000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "active"}, None)],
)
def test_spinning_is_limited(monkeypatch, chosen, spins):
    monkeypatch.setattr(os, "environ", dict(chosen))
    tuning.tune_process()
    assert os.environ.get("GOMP_SPINCOUNT") == spins
