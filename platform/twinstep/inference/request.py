"""Describes what `eval` and `predict` ask for: weights, and a config for each set of them.

The config is made from the weights' card (`model.json`) and the command's overrides.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from twinstep.config.composer import Composer
from twinstep.config.overrides import destination, normalised, parse
from twinstep.config.schema import Config
from twinstep.config.serialization import to_dict
from twinstep.contracts.backend import home_of_twin
from twinstep.contracts.data import Data, Dataset
from twinstep.errors import UsageError, listing
from twinstep.experiment.stages import Experiment
from twinstep.runs.best import Step
from twinstep.runs.folder import RunFolder
from twinstep.runs.weights import check_location, open_weights

_FOR_PREDICTION = ("backend", "model", "seed", "eval.batch_size", "run.trust")
_OF_BACKEND = ("name", "bridge", "check_bridge")
_OF_EVAL = ("samples", "variants", "evaluators", "sets")
_FOR_EVALUATION = (*_FOR_PREDICTION, "dataset", *(f"eval.{key}" for key in _OF_EVAL))


@dataclass(frozen=True)
class NoData(Dataset):
    """Stands in where weights come without a dataset, or none is needed."""

    def check(self) -> None:
        raise UsageError("These weights name no dataset. Add dataset=… and its settings.")

    def open(self) -> Data:
        raise NotImplementedError


NO_DATA = {"_target_": f"{__name__}.NoData"}


class Member(BaseModel):
    """Names one set of weights, with the config that it is used under."""

    name: str
    location: str
    """Says where a checkpoint or an export is, which has already been checked."""
    config: dict[str, Any]
    split: str = "val"
    """Names the split of the data, or the evaluation set, that the weights are applied to."""
    predicts: bool = False
    best: dict[str, Any] | None = None
    """Says by which `metric`, and on which `weights`, this step is the best of its run."""
    run: Path | None = None
    """Names the run that the weights lie in, if they do."""
    overrides: list[str] = []


class Request(BaseModel):
    """Holds a command's arguments, which the ranks read from a file."""

    members: list[Member]
    output: Path | None = None
    inputs: list[str] = []
    """Lists what to predict from. If it is empty, the members' split is used."""
    weights: str = "auto"


def members(
    composer: Composer,
    locations: Sequence[str],
    step: Step,
    overrides: Sequence[str],
    evaluating: bool,
) -> tuple[Config, list[Member]]:
    """Returns the first one's config, and all of them on its backend, as a process has only one."""
    found = [member(composer, each, step, overrides, evaluating) for each in locations]
    config = found[0][0]
    for own, each in found:
        bridge = own.backend.bridge and config.backend.name == "jax"
        each.config["backend"] |= {"name": config.backend.name, "bridge": bridge}
    return config, [each for _, each in found]


def member(
    composer: Composer, location: str, step: Step, overrides: Sequence[str], evaluating: bool
) -> tuple[Config, Member]:
    overrides = [normalised(line) for line in overrides]
    allowed = _FOR_EVALUATION if evaluating else _FOR_PREDICTION
    for override in map(parse, overrides):
        if not destination(override).startswith(allowed):
            raise UsageError(
                f"{override.input_line} has no effect here. These do: {listing(allowed, 12)}."
            )
    check_location(location, "RUN")
    weights = open_weights(location, step)
    if "model" not in weights.card:
        raise UsageError(f"{location} has no model.json, so its model is not known.")
    base = _base(weights.card, RunFolder(Path(location)), evaluating)
    config = composer.config(overrides, base)

    experiment = Experiment(config)
    available = experiment.model.backends()
    is_asked_for = any(line.startswith("backend=") for line in overrides)
    is_chosen = is_asked_for or base.get("backend", {}).get("name")
    home = home_of_twin(experiment.model, config.backend) if is_chosen else config.backend.name
    if home not in available:
        if is_asked_for:
            raise UsageError(f"{config.model.target} is written only for backend={available[0]}.")
        config = replace(config, backend=replace(config.backend, name=available[0]))  # type: ignore[arg-type]
    if evaluating:
        experiment.dataset.check()
    checked = weights.url or str(weights.path)
    return config, Member(
        name=weights.origin,
        location=checked,
        config=to_dict(config),
        best=weights.card.get("best"),
        run=_run_of(Path(location).absolute()),
        overrides=overrides,
    )


def _run_of(path: Path) -> Path | None:
    """Returns the run that a path names, or whose export or checkpoint it is."""
    if path.name == "export":
        path = path.parent
    elif path.parent.name == "checkpoints":
        path = path.parent.parent
    return path if RunFolder(path).exists() else None


def _base(card: dict[str, Any], run: RunFolder, evaluating: bool) -> dict[str, Any]:
    base = {
        "seed": card.get("seed", 0),
        "backend": {"precision": card.get("precision", "fp32")},
        "model": card["model"],
        "dataset": dict(card.get("dataset", NO_DATA) if evaluating else NO_DATA),
    }
    if run.exists():  # so that the run's own figures come out again
        stored = run.stored_config()
        base["backend"] |= {k: v for k, v in stored["backend"].items() if k in _OF_BACKEND}
        if evaluating:
            base["dataset"] = stored["dataset"]
            base["eval"] = {key: each for key, each in stored["eval"].items() if key in _OF_EVAL}
    return base
