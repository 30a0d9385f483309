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
from twinstep.runs.folder import RunFolder

_OUT_OF_MEMORY = ("out of memory", "resource_exhausted", "can't allocate memory")
MEMORY_ADVICE = (
    "These need less memory and give the same result: backend.microbatches=2 or more, "
    "backend.sharding=fsdp with more backend.devices, backend.activation_checkpointing=true, "
    "backend.ema_on_cpu=true, a smaller eval.batch_size. backend.precision=bf16 helps too."
)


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
    where = f"Rank {rank}" if ranks > 1 else "The run"
    summary = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    if isinstance(error, MemoryError) or any(each in str(error).lower() for each in _OUT_OF_MEMORY):
        return Failure(time.time(), 1, f"{where} ran out of memory. {summary}\n{MEMORY_ADVICE}")
    return Failure(time.time(), 1, f"{where} failed with {summary}", trace)


def leave_note(run: RunFolder, rank: int, failure: Failure) -> None:
    with contextlib.suppress(OSError):
        files.write_json(run.path / f".failure-{rank}.json", asdict(failure))


def first_noted(run: RunFolder) -> Failure | None:
    notes = run.path.glob(".failure-*.json")
    return min((Failure(**json.loads(note.read_text("utf-8"))) for note in notes), default=None)


def clear_notes(run: RunFolder) -> None:
    for note in run.path.glob(".failure-*.json"):
        note.unlink(missing_ok=True)
