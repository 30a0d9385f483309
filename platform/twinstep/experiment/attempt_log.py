"""Compares an attempt with the run's earlier ones, and records it in the summary."""

from twinstep.config.serialization import to_dict
from twinstep.contracts.data import Data
from twinstep.errors import UsageError
from twinstep.experiment.stages import Experiment
from twinstep.runs import lifecycle, provenance
from twinstep.runs.folder import RunFolder
from twinstep.runs.state import Attempt, Change

_RECORDED_GROUPS = ("backend", "log", "eval", "checkpoint", "tracker")


def check_continuable(experiment: Experiment, run: RunFolder, step: int) -> None:
    if step > (steps := experiment.timeline.steps):
        raise UsageError(
            f"schedule.steps={steps} is less than the {step} already made. "
            "To go back, add run.resume_from=STEP."
        )
    before, now = run.state().data, _describe(experiment.data)
    if before != now and not experiment.config.run.accept_changes:
        raise UsageError(
            f"The data has changed since this run began: it was {before}, and is {now}. To "
            "continue all the same, name the run with run.dir= and add run.accept_changes=true. "
            "To start anew, add run.fresh=true."
        )


def record_start(experiment: Experiment, run: RunFolder, step: int) -> None:
    config, timeline, data = experiment.config, experiment.timeline, _describe(experiment.data)
    with lifecycle.starting(run) as state:
        if step and state.data != data:
            differences = {"data": [state.data, data]}
            state.changes.append(Change(step=step, time=provenance.now(), differences=differences))
        if step:
            changed = provenance.warn_of_changed_source(run, state)
            state.changed_source = sorted({*state.changed_source, *changed})
        settings = {group: to_dict(getattr(config, group)) for group in _RECORDED_GROUPS}
        attempt = Attempt(
            command=state.request.command,
            revision=state.request.revision,
            time=provenance.now(),
            first_step=step,
            job=state.job,
            source=provenance.store_source(run),
            versions=provenance.versions(),
            devices=[experiment.backend.device_name] * config.backend.total_devices,
            state_bytes_per_device=experiment.trainer.state_bytes(),
            **settings | {"workers": config.dataset.workers},
        )
        state.attempts.append(attempt)
        state.steps, state.data = timeline.steps, data
        state.phases = {phase.name: (phase.start, phase.end) for phase in timeline.phases}


def _describe(data: Data) -> str:
    return f"{len(data.train)} training examples with fingerprint {data.fingerprint}"
