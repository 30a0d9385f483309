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
            processes.append(spec.start(thread_share(ranks), inherit=locks))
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
        failed = [rank for rank, code in enumerate(codes) if code and code < 128]
        if failed and deadline is None:
            deadline = time.monotonic() + _GRACE_SECONDS
        if None not in codes or (deadline and time.monotonic() > deadline):
            return _cause(run, codes, failed) if failed else max(code or 0 for code in codes)
        time.sleep(0.05)


def _cause(run: RunFolder, codes: list[int | None], failed: list[int]) -> Failure:
    """Returns the failure that set off the others.

    A rank that was killed without leaving a note came first: the others only noticed its absence.
    """
    silent = [rank for rank in failed if not (run.path / f".failure-{rank}.json").exists()]
    killed = [rank for rank in silent if codes[rank] == -signal.SIGKILL]
    if not killed and (noted := failures.first_noted(run)):
        return noted
    rank = (killed or silent)[0]
    return Failure(time.time(), 1, f"Rank {rank} {describe_exit(codes[rank] or 0)}")


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}. See its log."
    advice = f" If the system was out of memory: {failures.MEMORY_ADVICE}"
    return f"was killed by {signal.Signals(-code).name}.{advice if code == -signal.SIGKILL else ''}"
