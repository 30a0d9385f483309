"""Makes `breakpoint()` open a debugger on rank 0's terminal, and warn where there is none."""

import bdb
import contextlib
import os
import pkgutil
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from twinstep import terminal
from twinstep.contracts.backend_config import BackendConfig
from twinstep.host.progress import ProgressBar
from twinstep.runs.folder import RunFolder

QUIT = "The debugger was quit, or its input ended. Repeat the command to continue."
_CHOICE = "PYTHONBREAKPOINT"


@contextlib.contextmanager
def handled(settings: BackendConfig, run: RunFolder, rank: int) -> Iterator[None]:
    """Takes over `breakpoint()`, unless it is turned off or an editor's debugger already has."""
    chosen = os.environ.get(_CHOICE)
    if chosen == "0" or sys.breakpointhook is not sys.__breakpointhook__:
        yield
        return
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, sys, "breakpointhook", sys.breakpointhook)
        sys.breakpointhook = _Hook(chosen, settings, run, rank)
        if not chosen:  # Loader workers inherit it.
            os.environ[_CHOICE] = f"{__name__}.skip_in_worker"
            stack.callback(os.environ.pop, _CHOICE)
        yield


def mark(run: RunFolder) -> Path:
    """Returns the file that tells every rank's watchdog that a person is holding the run up."""
    return run.path / ".debugger"


def was_quit(error: BaseException | None) -> bool:
    """Says whether an error is the debugger's `quit`, or a library's wrapper round it."""
    return error is not None and (isinstance(error, bdb.BdbQuit) or was_quit(error.__context__))


def _skipping(reason: str) -> Callable[..., None]:
    def skip(*arguments: object, **options: object) -> None:
        warnings.warn(f"breakpoint() is skipped {reason}", stacklevel=2)

    return skip


skip_in_worker = _skipping(
    "in a loader worker, which has no terminal. To stop there, add dataset.workers=0."
)


class _Hook:
    def __init__(
        self, chosen: str | None, settings: BackendConfig, run: RunFolder, rank: int
    ) -> None:
        self._chosen, self._run, self._rank = chosen, run, rank
        self._traces = settings.name == "jax" and settings.compile is not False
        self._process, self._screen = os.getpid(), sys.stdout.fileno()

    @property
    def __call__(self) -> Callable[..., object]:
        """Returns the function to call. As a method, this would be where the debugger stops."""
        if os.getpid() != self._process:
            return skip_in_worker
        if self._rank:
            return _skipping("on all ranks but rank 0, for which they wait.")
        if not self._chosen and not _has_input():  # Another debugger may not need a terminal.
            return _skipping(
                "because this run has no terminal. To stop there, train one run from a shell."
            )
        self._hand_over_terminal()
        debugger: Callable[..., object] = pkgutil.resolve_name(self._chosen or "pdb.set_trace")
        return debugger

    def _hand_over_terminal(self) -> None:
        """Lasts for the rest of the attempt, since a debugger does not say when it is done."""
        mark(self._run).touch()
        ProgressBar.stop_drawing()
        if os.isatty(self._screen):
            # Python edits lines only on descriptors 0 and 1, and 1 has led to the log.
            os.dup2(self._screen, 1)
            sys.stdout = sys.__stdout__
        if self._traces:
            self._traces = False
            terminal.say(
                "JAX runs a model once to trace it, when its arrays have shapes and no values. "
                "To see values, and to stop at every step, add backend.compile=false."
            )


def _has_input() -> bool:
    return sys.stdin is not None and not os.path.samestat(
        os.fstat(sys.stdin.fileno()), Path(os.devnull).stat()
    )
