"""Peak memory against a bare loop's, and its growth over a long run."""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from bare_loops import LOOPS
from contest import Contender, Figure, compared, in_turns, report, resident
from workloads import BACKENDS, PROJECT, Workload, overrides, train

from twinstep.cli.main import run
from twinstep.host.gpus import visible_gpus

STEPS, STARTS = 4, 3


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


def once(*contenders):
    try:
        return [each.result() for each in contenders]
    finally:
        for each in contenders:
            each.close()


def memory():
    for backend in BACKENDS:
        words = overrides("wide", backend)
        peaks = [once(Contender(ours, words), Contender(bare, words)) for _ in range(STARTS)]
        yield f"memory/{backend}", compared(*zip(*peaks, strict=True), "MB", 1e-6)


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
    sizes = in_turns([Contender(long_run, backend) for backend in BACKENDS], 11, warmup=0) / 1e6
    for backend, (first, *_, last) in zip(BACKENDS, sizes, strict=True):
        remark = f"{last:.0f} MB at step 22,500 ÷ {first:.0f} MB at step 2,500"
        yield f"flat_memory/{backend}", Figure(last / first, remark)
