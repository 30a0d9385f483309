"""Starts the ranks of one machine, and ends them all if one fails."""

import os
import signal
import subprocess
import time
from collections.abc import Sequence
from dataclasses import asdict

from twinstep.launch import failures
from twinstep.launch.failures import Failure
from twinstep.launch.order import Order, thread_share
from twinstep.launch.signals import Signals
from twinstep.launch.world import World, free_port
from twinstep.runs.folder import RunFolder

_GRACE_SECONDS = 15.0
"""For the other ranks to notice a failure, and to close their trackers."""


def supervise(
    run: RunFolder, ranks: int, signals: Signals, locks: Sequence[int] = (), work: str = "train"
) -> int | Failure:
    port = free_port()
    worlds = [World(rank, ranks, rank, ranks, port=port) for rank in range(ranks)]
    # The ranks share the lock, so that the folder is free only when the last of them is gone.
    processes = [
        Order(str(run.path), parent=os.getpid(), world=asdict(world), work=work).start(
            thread_share(ranks), inherit=locks
        )
        for world in worlds
    ]
    try:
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
    """A rank that died without a note came first: the others only noticed its absence."""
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
