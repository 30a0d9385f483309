"""Starts a Python process that calls one function for one run."""

import contextlib
import json
import os
import pkgutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from twinstep import terminal
from twinstep.contracts.signals import Signals, die_with_parent, signals_held
from twinstep.errors import UsageError
from twinstep.host.origins import keep_original_paths
from twinstep.host.tuning import cores_in_affinity, tune_process
from twinstep.launch.world import forget_torchrun
from twinstep.runs import lifecycle
from twinstep.runs.folder import RunFolder

_BOOT = (
    "import json, sys; spec = json.loads(sys.argv.pop()); sys.path[:0] = spec['path']; "
    "from twinstep.launch.process import child_main; child_main(spec)"
)


def name_of(function: Callable[..., object]) -> str:
    """Returns the name by which another process can import a top-level function."""
    return f"{function.__module__}:{function.__name__}"


def _import_path() -> list[str]:
    return [each or os.getcwd() for each in sys.path]  # noqa: PTH109


@dataclass(frozen=True)
class ProcessSpec:
    """Describes what a new process should run. It travels as JSON on the command line."""

    function: str
    """Holds the `name_of` a function `(run, signals, **arguments)` that returns the exit status."""
    run: str
    arguments: dict[str, Any] = field(default_factory=dict)
    path: list[str] = field(default_factory=_import_path)
    """Lists the folders to import from, before the interpreter's own."""
    parent: int | None = None
    """Holds the id of the process that this one must not outlive."""

    def command(self) -> list[str]:
        """Returns the arguments for `exec`. No shell ever reads them."""
        return [sys.executable, "-P", "-c", _BOOT, json.dumps(asdict(self))]

    def start(
        self,
        env: Mapping[str, str] | None = None,
        inherit: Sequence[int] = (),
        reads_input: bool = False,
        **streams: Any,
    ) -> subprocess.Popen[bytes]:
        # In a session of its own, a child hears of Ctrl-C only from its parent, and so only once.
        with signals_held():
            return subprocess.Popen(
                self.command(),
                env={**os.environ, **(env or {})},
                stdin=None if reads_input else subprocess.DEVNULL,
                start_new_session=True,
                pass_fds=inherit,
                **streams,
            )


def child_main(fields: dict[str, Any]) -> NoReturn:
    """Runs a `ProcessSpec`. Every rank, trial and SLURM job starts here."""
    tune_process()
    keep_original_paths()
    spec = ProcessSpec(**fields)
    run = RunFolder(Path(spec.run))
    forget_torchrun()
    if spec.parent:
        die_with_parent(spec.parent)
    with stop_signals(run) as signals:
        try:
            status = pkgutil.resolve_name(spec.function)(run, signals, **spec.arguments)
        except UsageError as error:
            terminal.complain(str(error))
            status = 2
        exit_now(status)


def stop_signals(run: RunFolder) -> Signals:
    """Listens for signals, and marks the run as stopped if the process must leave unsaved."""
    return Signals(before_leaving=lambda: lifecycle.stop(run))


def exit_now(status: int) -> NoReturn:
    """Exits without the frameworks' exit hooks, which wait for ranks that may be dead."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(status)


def thread_share(processes: int) -> dict[str, str]:
    """Divides the cores among processes that would each take them all."""
    if processes == 1 or "OMP_NUM_THREADS" in os.environ:
        return {}
    return {"OMP_NUM_THREADS": str(max(1, cores_in_affinity() // processes))}
