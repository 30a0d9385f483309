"""Applies one set of weights, or an ensemble of several, to the inputs of `predict`."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from twinstep import terminal
from twinstep.config.components import locate
from twinstep.config.serialization import flatten, training_settings
from twinstep.contracts.capabilities import CANNOT_PREDICT, Predictor
from twinstep.contracts.hooks import HookedModel
from twinstep.contracts.model import Definition, is_overridden
from twinstep.errors import UsageError, listing
from twinstep.inference.hooked import predict_with_hooks
from twinstep.inference.trained import Trained
from twinstep.launch.capture import real_stdout
from twinstep.supervised import prediction
from twinstep.supervised.definition import Supervised
from twinstep.supervised.inputs import read_split
from twinstep.training.predictor import Ensemble

STANDARD_STREAM = "-"


def check_can_predict(model: Definition, target: str, from_split: bool) -> None:
    """Makes the refusals that need no weights, so that they come before any rank is started."""
    if isinstance(model, HookedModel | Supervised):
        return
    if not is_overridden(model.for_prediction(), "predict"):
        raise UsageError(f"{target} {CANNOT_PREDICT}")
    if from_split:
        raise UsageError("--split is for a LightningModule or model=supervised. Name the inputs.")


def predict(members: Sequence[Trained], inputs: list[str], output: Path, weights: str) -> None:
    first = members[0]
    if not inputs and first.split != "val" and not first.set_name and first.eval_sets:
        raise UsageError(f"The split {first.split} has several loaders, and predict takes one.")
    output.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(first.model, HookedModel):
        predict_with_hooks(first, inputs, output, weights)
    elif inputs:
        predictor = _loaded(members, weights)
        with contextlib.ExitStack() as stack:
            if str(output) == STANDARD_STREAM:
                stack.enter_context(contextlib.suppress(BrokenPipeError))  # as under `| head`
                stack.enter_context(real_stdout())
            first.model.predict(predictor, inputs, output)
    else:
        model, source = first.model, first.chosen.data.val
        assert isinstance(model, Supervised) and source  # An empty split has been refused.
        batches = read_split(source, first.split, model, first.facts)
        prediction.predict(model, _loaded(members, weights), batches, output)


def _loaded(members: Sequence[Trained], weights: str) -> Predictor:
    loaded = [each.load_for_prediction(weights) for each in members]
    if len(loaded) == 1:
        return loaded[0]
    terminal.say(f"Averaging an ensemble of {len(loaded)}")
    return Ensemble(loaded)


def check_ensemble(members: Sequence[Trained]) -> None:
    """Raises `UsageError` unless the members' outputs mean the same, and may be averaged."""
    first, *others = members
    if others and not first.model.ensemble_methods:
        raise UsageError(
            f"{first.config.model.target} has no outputs that may be averaged over runs. Name one "
            "run, or list such methods of the twin in the definition's `ensemble_methods`."
        )
    origins = [_origin(each) for each in members]
    for other in others:
        if origins.count(_origin(other)) > 1:
            raise UsageError(f"The weights of {other.name} are named twice, and would count twice.")
        ours, theirs = _meaning(first), _meaning(other)
        if keys := sorted(key for key in ours | theirs if ours.get(key) != theirs.get(key)):
            raise UsageError(
                f"{first.name} and {other.name} cannot form an ensemble, because they differ in "
                f"{listing(keys)}."
            )


def _origin(member: Trained) -> tuple[Path, int | None]:
    """Identifies the weights, which a run's export shares with one of its checkpoints."""
    return (member.member.run or member.weights.path).resolve(), member.weights.card.get("step")


def _meaning(member: Trained) -> dict[str, Any]:
    """Returns the settings and facts by which the first member reads inputs and labels outputs."""
    model = training_settings(member.config.model, "model.")
    model["model._target_"] = locate(member.config.model.target)  # A class may have several names.
    facts = {key: value for key, value in member.facts.items() if key != "original"}
    return model | flatten(facts, "the data's ")
