"""What a new process is told: which run, which code, and which place among the ranks."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from twinstep.launch.signals import signals_held

_BOOT = (
    "import json, sys; order = json.loads(sys.argv.pop()); sys.path[:0] = order['path']; "
    "from twinstep.launch.attempt import obey; obey(order)"
)


def _import_path() -> list[str]:
    return [each or os.getcwd() for each in sys.path]  # noqa: PTH109


@dataclass(frozen=True)
class Order:
    run: str
    path: list[str] = field(default_factory=_import_path)
    """Where to import from, before the interpreter's own places."""
    parent: int | None = None
    """The process that this one must not outlive."""
    world: dict[str, Any] | None = None
    """Given to a rank. A process without it takes the run's lock, and starts ranks if need be."""
    work: str = "train"
    """What a rank does: `train`, or `serve` a request to evaluate or predict."""
    max_restarts: int | None = None
    """Given to a SLURM job, which may then requeue itself."""

    def command(self) -> list[str]:
        """No shell ever reads it."""
        return [sys.executable, "-P", "-c", _BOOT, json.dumps(asdict(self))]

    def start(
        self, env: Mapping[str, str] | None = None, inherit: Sequence[int] = (), **streams: Any
    ) -> subprocess.Popen[bytes]:
        # In a session of its own, a child hears of Ctrl-C only from its parent, and so only once.
        with signals_held():
            return subprocess.Popen(
                self.command(),
                env={**os.environ, **(env or {})},
                stdin=subprocess.DEVNULL,
                start_new_session=True,
                pass_fds=inherit,
                **streams,
            )


def thread_share(processes: int) -> dict[str, str]:
    """Divides the cores among processes that would each take them all."""
    if processes == 1 or "OMP_NUM_THREADS" in os.environ:
        return {}
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {"OMP_NUM_THREADS": str(max(1, (cores or 1) // processes))}
