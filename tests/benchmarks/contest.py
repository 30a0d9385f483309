"""Times contenders in turns, each in a process of its own, so that no setting leaks between them.

A contender is a function and its arguments. It prepares itself, and then calls `take_turns`, or
`report` each time that it has finished a turn.
"""

import contextlib
import multiprocessing
import os
import re
import time
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from twinstep.contracts.ranks import World
from twinstep.launch.process import thread_share
from twinstep.launch.world import free_port

_SETTLING_SECONDS = 0.03
"""Threads spin for a moment after their work, and would slow the next contender down."""
_referee = None


class Figure(NamedTuple):
    ratio: float
    remark: str


class Contender:
    """With several ranks, the function's last argument is its `World`, and rank 0 reports."""

    def __init__(self, function, *arguments, ranks=None):
        spawn, port = multiprocessing.get_context("spawn"), free_port()
        self._pipe, theirs = spawn.Pipe()
        self._processes = []
        for rank in range(ranks or 1):
            world = [World(rank, ranks, rank, ranks, port=port)] if ranks else []
            task = (
                None if rank else theirs,
                thread_share(ranks or 1),
                function,
                [*arguments, *world],
            )
            self._processes.append(spawn.Process(target=_enter, args=task))
            self._processes[-1].start()

    def wait(self):
        """Waits until it has a result or has ended, and says whether it has a result."""
        return self._pipe in wait([self._pipe, *(each.sentinel for each in self._processes)])

    def result(self):
        if not self.wait():
            raise RuntimeError("A contender has ended.")
        return self._pipe.recv()

    def turn(self):
        time.sleep(_SETTLING_SECONDS)
        self._pipe.send(None)
        return self.result()

    def close(self):
        for process in self._processes:
            workers = psutil.Process(process.pid).children(True) if process.is_alive() else []
            for each in (process, *workers):
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            process.join()


def _enter(pipe, env, function, arguments):
    global _referee
    _referee = pipe
    os.environ.update(env)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    function(*arguments)


def report(result):
    """Returns when the next turn has come. Other ranks go on, to wait in their next collective."""
    if _referee:
        _referee.send(result)
        _referee.recv()


def resident(field):
    """`VmRSS` now or `VmHWM` at its highest, in bytes. Linux only."""
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def take_turns(work):
    while True:
        report(timed(work))


def timed(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def in_turns(contenders, turns, warmup=1):
    """Each contender's results. Their first turns, which compile, run at once and do not count."""
    try:
        for each in contenders:
            each.result()
        results = np.empty((len(contenders), warmup + turns))
        for turn in range(warmup + turns):
            for at in np.roll(range(len(contenders)), turn):  # so that none always follows another
                results[at, turn] = contenders[at].turn()
        return results[:, warmup:]
    finally:
        for each in contenders:
            each.close()


def compared(ours, theirs, unit="ms", scale=1e3):
    """The ratio of the medians, with the quartiles of the turns' own ratios."""
    low, high = np.quantile(np.divide(ours, theirs), [0.25, 0.75])
    mine, other = np.median(ours), np.median(theirs)
    remark = f"{low:.2f}–{high:.2f}; {scale * mine:.4g} ÷ {scale * other:.4g} {unit}"
    return Figure(float(mine / other), remark)
