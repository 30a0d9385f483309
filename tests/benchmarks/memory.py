"""Peak memory against a bare loop's, and its growth over a long run."""

import functools
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from bare_loops import LOOPS
from contest import Contender, contest, ready, report, resident
from figures import Figure
from workloads import BACKENDS, PROJECT, Workload, overrides, train

from twinstep.cli.main import run
from twinstep.host.gpus import visible_gpus

STEPS = 12


def peak():
    """The whole process's, or on a GPU its tensors'."""
    if not visible_gpus():
        return resident("VmHWM")
    if "twinstep_jax.twin" in sys.modules:
        return sys.modules["jax"].devices()[0].memory_stats()["peak_bytes_in_use"]
    return sys.modules["torch"].cuda.max_memory_allocated()


@dataclass
class Peak:
    def __call__(self, step, metrics):
        if step == STEPS:
            report(peak())


def ours(words):
    train([*words, "+callbacks.peak._target_=memory.Peak"])


def bare(words):
    work = Workload(words)
    LOOPS[work.config.backend.name](work, tuned=False)(STEPS + 2)
    report(peak())


def once(function, words):
    with Contender(function, words) as contender:
        return contender.result()


def memory(backends=BACKENDS):
    for backend in backends:
        turns = (functools.partial(once, each, overrides("wide", backend)) for each in (ours, bare))
        yield contest(f"memory/{backend}", *turns, unit="MB", scale=1e-6, fewest=4)


@dataclass
class Resident:
    def __call__(self, step, metrics):
        if step % 2000 == 500:  # long after a checkpoint
            report(resident("VmRSS"))


def long_run(backend):
    folder = Path(tempfile.mkdtemp(), "run")
    words = overrides("tiny", backend, "checkpoint.every=1000", "log.every=10", f"run.dir={folder}")
    run([f"--config-dir={PROJECT}", *words, "+callbacks.resident._target_=memory.Resident"])


def flat_memory():
    """With the real loader, 2,000 lines of metrics and 20 checkpoints between the two."""
    for backend in BACKENDS:
        with ready(Contender(long_run, backend), warmup=0) as (contender,):
            first, *_, last = (contender() / 1e6 for _ in range(11))
        remark = f"{last:.0f} MB at step 22,500 ÷ {first:.0f} MB at step 2,500"
        yield Figure(f"flat_memory/{backend}", last / first, remark)
