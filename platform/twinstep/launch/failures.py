"""Records each rank's failure in a note.

When one rank fails the others follow, and the earliest note tells the cause from its consequences.
"""

import contextlib
import json
import logging
import time
import traceback
from dataclasses import asdict, dataclass

from twinstep import terminal
from twinstep.errors import RunError, UsageError
from twinstep.host import files
from twinstep.launch import breakpoints
from twinstep.launch.warnings_once import SHOWN
from twinstep.runs.folder import RunFolder

_SMALLER_STEPS = (
    "backend.microbatches=2 or more, backend.activation_checkpointing=true, a smaller "
    "eval.batch_size, backend.sharding=fsdp with more devices"
)
_DEVICE_ADVICE = (
    f"These need less of the device's memory: {_SMALLER_STEPS}, backend.ema_on_cpu=true, and "
    "backend.precision=bf16."
)
HOST_ADVICE = (
    "These need less of the host's memory: fewer dataset.workers, backend.ema_on_cpu=false, and a "
    "dataset that reads examples as they are needed. On SLURM, raise hydra.launcher.mem_gb. If the "
    f"model runs on the CPU, so do {_SMALLER_STEPS}."
)
_ADVICE_BY_WORDS = {
    "can't allocate memory": ("host", HOST_ADVICE),  # torch's allocator for the CPU
    "out of host memory": ("host", HOST_ADVICE),
    "out of memory allocating": ("host", HOST_ADVICE),  # XLA's allocator for the CPU
    "out of memory": ("device", _DEVICE_ADVICE),
    "resource_exhausted": ("device", _DEVICE_ADVICE),
}


@dataclass(frozen=True, order=True)
class Failure:
    time: float
    status: int
    message: str
    traceback: str = ""

    def show(self) -> None:
        if self.traceback:
            terminal.console(stderr=True).print(self.traceback.rstrip())
        terminal.complain(self.message)


def from_exception(error: BaseException, rank: int, ranks: int) -> Failure:
    trace = "".join(traceback.format_exception(error))
    logging.getLogger("twinstep").error(trace)
    if isinstance(error, UsageError | RunError):
        return Failure(time.time(), 2 if isinstance(error, UsageError) else 1, str(error))
    if breakpoints.was_quit(error):
        return Failure(time.time(), 1, breakpoints.QUIT)
    where = f"Rank {rank}" if ranks > 1 else "The run"
    summary = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    if isinstance(error, SystemExit):
        frame = traceback.extract_tb(error.__traceback__)[-1]
        call = f"sys.exit({error.code!r}) in {frame.filename}:{frame.lineno}"
        return Failure(time.time(), 1, f"{where} was ended by {call}. Repeat it to continue.")
    matches = (each for words, each in _ADVICE_BY_WORDS.items() if words in str(error).lower())
    if found := ("host", HOST_ADVICE) if isinstance(error, MemoryError) else next(matches, None):
        kind, advice = found
        return Failure(
            time.time(), 1, f"{where} ran out of memory on the {kind}. {summary}\n{advice}"
        )
    return Failure(time.time(), 1, f"{where} failed with {summary}", trace)


def leave_note(run: RunFolder, rank: int, failure: Failure) -> None:
    with contextlib.suppress(OSError):
        files.write_json(run.path / f".failure-{rank}.json", asdict(failure))


def first_noted(run: RunFolder) -> Failure | None:
    notes = run.path.glob(".failure-*.json")
    return min((Failure(**json.loads(note.read_text("utf-8"))) for note in notes), default=None)


def clear_notes(run: RunFolder) -> None:
    """Removes what the ranks of an attempt have told each other of failures and warnings."""
    breakpoints.mark(run).unlink(missing_ok=True)
    files.remove(run.logs / SHOWN)
    for note in run.path.glob(".failure-*.json"):
        note.unlink(missing_ok=True)
