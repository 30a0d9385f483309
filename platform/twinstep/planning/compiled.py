"""Has the backend compile the real step from abstract arrays, for `plan --compile`."""

from typing import Any

from twinstep.contracts.backend import backend_module
from twinstep.errors import UsageError
from twinstep.planning.assumptions import Assumed


def check_compilable(experiment: Assumed) -> None:
    settings = experiment.config.backend
    if settings.name != "jax":
        raise UsageError(
            f"--compile reads XLA's program, and backend={settings.name} has none. Leave it out: "
            "that backend's estimate comes from running the twin on fake tensors."
        )
    if settings.compile is False:
        raise UsageError("--compile needs a compiled step. Remove backend.compile=false.")


def abstract_trainer(experiment: Assumed) -> Any:
    kind = backend_module(experiment.config.backend.name, "compilation").AbstractTrainer
    return kind(experiment.trainer_spec, experiment.optimization)


def compiled_step(experiment: Assumed) -> dict[str, Any]:
    """Returns the most that any phase's step holds on one device, and the most that one sends."""
    columns, knobs = experiment.columns, experiment.timeline.at(0).knobs
    trainer, stages = abstract_trainer(experiment), set(experiment.optimization.stages.values())
    steps = [trainer.compiled(stage, columns, knobs) for stage in stages]
    largest = max(steps, key=lambda step: step.arguments + step.temporaries)
    sent = max((step.sent for step in steps), key=lambda kinds: sum(kinds.values()))
    return {
        "arguments": largest.arguments,
        "temporaries": largest.temporaries,
        "peak": largest.arguments + largest.temporaries,
        "sent": sum(sent.values()),
        "collectives": sent,
    }
