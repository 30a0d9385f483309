"""Says whether a command would start its run, continue it, or find nothing to do."""

from typing import Any

from twinstep.errors import UsageError, listing
from twinstep.jobs.trials import Trial
from twinstep.planning.assumptions import blank_keys
from twinstep.results.records import read_records
from twinstep.runs import continuation


def run_status(trial: Trial) -> dict[str, Any]:
    action, step, reason = _action(trial)
    folder = None if action == "unknown" else str(trial.run.path)
    return {"action": action, "step": step, "folder": folder, "reason": reason}


def _action(trial: Trial) -> tuple[str, int | None, str | None]:
    config, run = trial.config, trial.run
    if blanks := blank_keys(config):
        return "unknown", None, f"Its folder follows from {listing(blanks)}, which is not set."
    try:
        due = continuation.has_work_left(config, run)
    except UsageError as error:
        return "refused", None, str(error)
    if not run.exists():
        return "start", 0, None
    state = run.state()
    if not due:
        return "done", state.step, None
    if (status := read_records([run])[0].status) in ("queued", "running"):
        return "busy", state.step, f"It is {status}."
    step = continuation.rewind_step(config, run) or state.checkpoint
    return "continue" if step else "start", step, None
