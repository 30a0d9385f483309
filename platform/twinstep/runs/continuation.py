"""Decides whether a config may continue a run, and from where. Nothing here changes the run."""

from itertools import takewhile

from twinstep.config.schema import Config
from twinstep.errors import UsageError, listing
from twinstep.runs import identity
from twinstep.runs.checkpoints import FolderStore
from twinstep.runs.folder import RunFolder

_CONTENTS = ("config.yaml", "metrics.jsonl", "checkpoints", "export", "media", "logs", "source")


def has_work_left(config: Config, run: RunFolder) -> bool:
    """Says whether there is anything to train. Raises if `config` may not continue `run`."""
    if not run.exists():
        if config.run.resume_from:
            raise UsageError(f"run.resume_from={config.run.resume_from}, but {run} has no run.")
        if taken := [name for name in _CONTENTS if (run.path / name).exists()]:
            raise UsageError(
                f"{run} has {listing(taken)} but no summary.json, so it is not a run that can "
                "continue. Name another run.dir."
            )
        return True
    state, changes = run.state(), identity.differences(config, run)
    if changes and not config.run.accept_changes:
        raise UsageError(
            f"{run} was trained with other settings:{identity.describe(changes)}\nTo continue it "
            f"with the new ones, add run.dir={run} run.accept_changes=true. To start anew, add "
            "run.fresh=true."
        )
    if step := rewind_step(config, run):
        if step not in (found := FolderStore(run).all()):
            raise UsageError(
                f"run.resume_from={step}, but {run} has checkpoints only at: "
                f"{listing(found) or 'none'}."
            )
        return True
    stop_at = config.run.stop_at
    stopped = state.status == "stopped" and stop_at and state.checkpoint >= stop_at
    return bool(changes) or not (stopped or state.status == "finished")


def rewind_step(config: Config, run: RunFolder) -> int | None:
    """Returns the step to go back to. A repeated command does not go back a second time."""
    step = config.run.resume_from
    repeated = step == run.state().resumed_from and not (step and identity.differences(config, run))
    return None if repeated else step


def kept_lengths(config: Config, run: RunFolder) -> dict[str, int]:
    """Returns the lengths of the phases that stay as they were if `config` continues `run`."""
    state, changes = run.state(), identity.differences(config, run)
    kept = state.kept_lengths
    if identity.LENGTH_KEY in changes:
        earlier = list(state.phases.items())[:-1]  # The last phase takes up the new steps.
        kept = {name: end - start for name, (start, end) in earlier if end <= state.checkpoint}
    # A decision that the run will make again opens its phase, and with it the later ones.
    start = rewind_step(config, run) or state.checkpoint
    ended = (each for each in state.decisions if each["action"] == "end_phase")
    reopened = {each["phase"] for each in ended if each["step"] >= start}
    settled = takewhile(lambda name: name not in reopened, kept)
    return {name: kept[name] for name in settled if f"schedule.phases.{name}.length" not in changes}
