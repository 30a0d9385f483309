"""What a 1 GB checkpoint costs, and how much sooner a restart takes its first step."""

import os
import re
import subprocess
import sys
import tempfile
import time

import numpy as np
from contest import Contender, compared, report, timed
from workloads import BACKENDS, overrides, train

from twinstep.training.loop import Loop

TURNS, STARTS = 5, 3


def instead_of_fit(loop, batches):
    def steps(count):
        for _ in range(count):
            loop._train(loop.timeline.at(loop.step), batches)
        loop.monitor.catch_up()

    def blocking():
        loop._save()
        loop.saver.wait()

    steps(2)
    blocking()
    # Enough steps for the save to end behind them, or the rest of it would count as lost.
    step = timed(lambda: steps(2)) / 2
    count = int(2 * timed(blocking) / step) + 1
    turns = []
    for _ in range(TURNS):
        unbroken, waiting = timed(lambda: steps(count)), timed(blocking)
        steps(1)
        pause = timed(loop._save)
        slowed = timed(lambda: steps(count)) + timed(loop.saver.wait)
        turns.append((pause + slowed - unbroken, pause, waiting))
    report(turns)


def ours(words):
    Loop.fit = instead_of_fit
    train(words)


def save_stall():
    """`save_stall` counts the steps that the writing slows down, and `save_pause` does not."""
    for backend in BACKENDS:
        contender = Contender(ours, overrides("wide", backend, "model.depth=30"))
        try:
            lost, pause, blocking = np.transpose(contender.result())
        finally:
            contender.close()
        yield f"save_stall/{backend}", compared(lost, blocking, "s", 1)
        yield f"save_pause/{backend}", compared(pause, blocking, "s", 1)


def seconds_to_a_step(folder, stop_at):
    """From the start of the command to its first line of progress."""
    words = "+experiment=mae_resnet", "backend=jax", f"run.stop_at={stop_at}"
    env = os.environ | {"XDG_CACHE_HOME": folder}
    env.pop("JAX_COMPILATION_CACHE_DIR", None)
    command, started = [sys.executable, "-m", "twinstep", *words], time.perf_counter()
    with subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, text=True) as run:
        times = [time.perf_counter() for line in run.stdout if re.search(r"\d+/\d+ +loss", line)]
    assert run.returncode == 0
    return times[0] - started


def warm_start():
    folders = [tempfile.mkdtemp() for _ in range(STARTS)]
    first, again = np.transpose([[seconds_to_a_step(f, step) for step in (3, 6)] for f in folders])
    yield "warm_start/jax", compared(again, first, "s", 1)
