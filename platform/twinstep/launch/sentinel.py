"""Ends a rank that hangs in native code while it holds the interpreter's lock.

No thread of such a rank can run, so this is a process of its own. It is started as a script, and
imports Twinstep only once it has a failure to record.
"""

import os
import select
import signal
import sys
from pathlib import Path

_POLL_SECONDS = 1.0


def _has_hung(rank: int, seconds: float) -> bool:
    """Waits for bytes on the standard input, and returns False when it is closed."""
    silent = 0.0
    while silent < seconds:
        if not select.select([0], [], [], _POLL_SECONDS)[0]:
            silent += _POLL_SECONDS * (not _is_suspended(rank))
        elif os.read(0, 4096):
            silent = 0.0
        else:
            return False
    return True


def _is_suspended(process: int) -> bool:
    status = Path(f"/proc/{process}/stat")
    return status.exists() and status.read_text().rpartition(")")[2].split()[0] in "Tt"


def _end(rank: int, run: str, message: str) -> None:
    from twinstep.runs import lifecycle
    from twinstep.runs.folder import RunFolder

    try:
        lifecycle.fail(RunFolder(Path(run)), message)
        print(f"Error: {message}", file=sys.stderr)
    finally:
        os.kill(rank, signal.SIGABRT)  # faulthandler then writes the rank's stack to its log.


if __name__ == "__main__":
    rank, seconds, run, message, *import_path = sys.argv[1:]
    if _has_hung(int(rank), float(seconds)):
        sys.path[:] = import_path
        _end(int(rank), run, message)
