"""Starts the ranks of one machine, and ends them all if one fails."""

import os
import signal
import subprocess
import time
from collections.abc import Sequence
from dataclasses import asdict

from twinstep.contracts.ranks import World
from twinstep.contracts.signals import Signals
from twinstep.launch import failures
from twinstep.launch.failures import Failure
from twinstep.launch.process import ProcessSpec, name_of, thread_share
from twinstep.launch.rank import Task, run_rank, supervised_rank
from twinstep.launch.world import free_port
from twinstep.runs.folder import RunFolder

_GRACE_SECONDS = 15.0
"""Gives the other ranks time to notice a failure, and to close their trackers."""


def run_on_ranks(
    task: Task, run: RunFolder, ranks: int, signals: Signals, locks: Sequence[int] = ()
) -> int | Failure:
    """Runs a task in this process if it has one rank, and otherwise in a new process for each."""
    if ranks == 1:
        return run_rank(task, run, World(), signals)
    port, processes = free_port(), []
    try:
        for rank in range(ranks):
            world = World(rank, ranks, rank, ranks, port=port)
            arguments = {"task": name_of(task), "world": asdict(world)}
            spec = ProcessSpec(
                name_of(supervised_rank), str(run.path), arguments, parent=os.getpid()
            )
            # The ranks share the lock, so that the folder is free only when the last is gone.
            processes.append(spec.start(thread_share(ranks), inherit=locks, reads_input=rank == 0))
        return _watch(run, processes, signals)
    finally:
        for process in processes:
            process.kill()
            process.wait()


def _watch(run: RunFolder, ranks: list[subprocess.Popen[bytes]], signals: Signals) -> int | Failure:
    forwarded, deadline = 0, None
    while True:
        for number in signals.received[forwarded:]:
            forwarded += 1
            for process in ranks:
                process.send_signal(number)
        codes = [process.poll() for process in ranks]
        if deadline is None and any(code is not None for code in codes):
            deadline = time.monotonic() + _GRACE_SECONDS
        if None not in codes or (deadline and time.monotonic() > deadline):
            if any(code and code < 128 for code in codes):
                return _cause(run, codes)
            return max(code or 0 for code in codes)
        time.sleep(0.05)


def _cause(run: RunFolder, codes: list[int | None]) -> Failure:
    """Returns the failure that set off the others.

    A rank that ended without leaving a note came first, and the others only noticed its absence.
    The exception is SIGABRT, with which JAX ends a rank whose peer has gone.
    """
    silent = {
        rank: code
        for rank, code in enumerate(codes)
        if code is not None and code < 128 and not (run.path / f".failure-{rank}.json").exists()
    }
    crashed = [rank for rank, code in silent.items() if code <= 0 and code != -signal.SIGABRT]
    if not crashed and (noted := failures.first_noted(run)):
        return noted
    rank = (crashed or list(silent))[0]
    return Failure(time.time(), 1, f"Rank {rank} {describe_exit(silent[rank])}")


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}. See its log."
    if code == -signal.SIGKILL:
        return f"was killed by SIGKILL, perhaps for lack of memory. {failures.HOST_ADVICE}"
    return f"was killed by {signal.Signals(-code).name}. Its log has its stack."
