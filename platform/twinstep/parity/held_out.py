"""Finds what an evaluation would give a twin: each variant's batches, and evaluators' calls."""

from dataclasses import replace
from typing import Any

from twinstep.contracts.data import Batch
from twinstep.contracts.step import StepPlan
from twinstep.data.batches import EvalBatches
from twinstep.experiment.stages import Experiment


class _Called(BaseException):
    """Stops an evaluator, whatever it catches, and carries the method and batch that it chose."""


class _Listener:
    """Stands in for the trainer, so that an evaluator ends at its first call of the twin."""

    def __init__(self, trainer: object) -> None:
        self._trainer = trainer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)

    def predict(self, method: str, batch: Batch, plan: StepPlan) -> Batch:
        raise _Called(method, batch)


def batches_by_prefix(experiment: Experiment, plan: StepPlan) -> dict[str, EvalBatches]:
    """Returns the batches of `eval` and of each variant, under the prefixes of their metrics.

    Training examples stand in if none are held out.
    """
    evaluation, data = experiment.evaluation(plan), experiment.data
    if not data.val:
        evaluation = replace(evaluation, data=replace(data, val=data.train))
    chosen = experiment.config.eval.variants
    variants = experiment.model.variants if chosen is None else chosen
    modes = {"eval": "eval"} | {f"eval_{variant}": variant for variant in variants}
    return {prefix: evaluation.batches(mode) for prefix, mode in modes.items()}


def evaluators_calls(experiment: Experiment, plan: StepPlan) -> tuple[dict[str, Batch], list[str]]:
    """Returns the method that each evaluator calls first, with its batch, and any errors met."""
    calls: dict[str, Batch] = {}
    errors: list[str] = []
    if not experiment.data.val:
        return calls, errors
    listener: Any = _Listener(experiment.trainer)
    config = experiment.config
    config = replace(config, dataset=replace(config.dataset, workers=0))
    evaluation = replace(experiment.evaluation(plan), config=config, trainer=listener)
    own = [lambda given, c=each: c.build()(given) for each in config.eval.evaluators.values()]
    for evaluator in (*experiment.model.evaluators(), *own):
        try:
            evaluator(evaluation)
        except _Called as called:
            calls.setdefault(*called.args)
        except Exception as error:  # A missing file or extra says nothing about the twins.
            errors.append(f"{type(error).__name__}: {error}")
    return calls, errors
