"""Compares an attempt with the run's earlier ones, and records it in the summary."""

from twinstep import terminal
from twinstep.config.serialization import to_dict
from twinstep.errors import UsageError, listing
from twinstep.experiment import inputs
from twinstep.experiment.stages import Experiment
from twinstep.host.origins import edited_resources
from twinstep.runs import lifecycle, provenance
from twinstep.runs.folder import RunFolder
from twinstep.runs.state import Attempt, Change, Differences, RunState
from twinstep.training.eval_sets import on_test_data

_RECORDED_GROUPS = ("backend", "log", "eval", "checkpoint", "tracker")


def check_continuable(experiment: Experiment, run: RunFolder, step: int) -> None:
    if step > (steps := experiment.timeline.steps):
        raise UsageError(
            f"schedule.steps={steps} is less than the {step} already made. "
            "To go back, add run.resume_from=STEP."
        )
    state, now = run.state(), inputs.describe(experiment.data)
    change = listing(inputs.changed(state, _of_data(experiment) | _newly_read(experiment, state)))
    change = f"it was {state.data}, and is {now}" if state.data != now else change
    if change and not experiment.config.run.accept_changes:
        raise UsageError(
            f"The data has changed since this run began: {change}. To continue all the same, "
            "name the run with run.dir= and add run.accept_changes=true. To start anew, add "
            "run.fresh=true."
        )


def record_start(experiment: Experiment, run: RunFolder, step: int) -> None:
    config, timeline = experiment.config, experiment.timeline
    data = inputs.describe(experiment.data)
    if edited := edited_resources():
        terminal.warn(
            f"{listing(map(str, edited))} changed after this sweep was submitted. To keep the old "
            "contents, your modules' `__file__` is in the sweep's copy. Large files and data "
            "folders are links there, which `rglob` and `os.walk` do not enter."
        )
    with lifecycle.starting(run) as state:
        _record_inputs(experiment, state, step)
        state.on_test_data = on_test_data(experiment.data, experiment.model.variants)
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


def _of_data(experiment: Experiment) -> inputs.Fingerprints:
    """Includes the parts that the model adds as it prepares the data."""
    return inputs.of_data(experiment.raw_data) | dict(experiment.data.parts)


def _newly_read(experiment: Experiment, state: RunState) -> inputs.Fingerprints:
    """Returns the model's files if it prepares the data in a new way, as they may now shape it."""
    added = experiment.data.parts.keys() - experiment.raw_data.parts.keys() - state.inputs.keys()
    return inputs.of_weights(experiment.config, ("model.",)) if added else {}


def _record_inputs(experiment: Experiment, state: RunState, step: int) -> None:
    data, weights = _of_data(experiment), inputs.of_weights(experiment.config)
    if not step:
        state.inputs = data | weights
        return
    differences: Differences = {
        name: [state.inputs[name], data[name]] for name in inputs.changed(state, data)
    }
    if state.data != (now := inputs.describe(experiment.data)):
        differences = {"data": [state.data, now]}
    if differences:
        state.changes.append(Change(step=step, time=provenance.now(), differences=differences))
    state.inputs |= data
    if names := inputs.changed(state, weights):
        terminal.warn(
            f"THE INPUTS HAVE CHANGED since this run began: {listing(names)}. It continues from "
            "its own checkpoint. To start from the present ones, add run.fresh=true."
        )
