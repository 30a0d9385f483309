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

import numpy as np
import psutil
from figures import Figure

from twinstep.contracts.ranks import World
from twinstep.launch.process import thread_share
from twinstep.launch.world import free_port

_SETTLING_SECONDS = 0.01
"""Threads spin for a moment after their work, and would slow the next contender down."""
_MOST_SECONDS = float(os.environ.get("TWINSTEP_BENCH_SECONDS", 180))
"""Limits the turns for a figure that lies close to its target."""
_referee = None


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

    def __call__(self):
        """Gives it a turn, and returns what it reports."""
        time.sleep(_SETTLING_SECONDS)
        self._pipe.send(None)
        return self.result()

    def __enter__(self):
        return self

    def __exit__(self, *_):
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


def take_turns(work, count=1):
    """Reports, turn after turn, the time of each of the `count` things that `work` does."""
    while True:
        report(timed(work) / count)


def timed(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


@contextlib.contextmanager
def ready(*contenders, warmup=2):
    """Lets contenders prepare themselves at once, warms them up, and ends them afterwards."""
    with contextlib.ExitStack() as stack:
        for each in [stack.enter_context(each) for each in contenders]:
            each.result()
        for each in contenders * warmup:
            each()
        yield contenders


def contest(key, *turns, pair=None, unit="ms", scale=1e3, fewest=16):
    """Calls ours and theirs alternately, until the figure is decided or the time is up.

    Each of `turns` returns measurements. If there are more than two, `pair` makes two of them.
    The figure is looked at only when the rounds have doubled, so few looks can end it by chance.
    """
    rounds, look, deadline = [], fewest, time.monotonic() + _MOST_SECONDS
    while True:
        order = list(enumerate(turns))[:: -1 if len(rounds) % 2 else 1]  # None is always first.
        rounds.append(np.ravel([each for _, each in sorted((at, turn()) for at, turn in order)]))
        is_late = len(rounds) >= fewest and time.monotonic() > deadline
        if is_late or len(rounds) == look:
            results = np.transpose(rounds)
            figure = Figure.paired(key, *(pair(*results) if pair else results), unit, scale)
            if is_late or figure.is_decided:
                return figure
            look *= 2
