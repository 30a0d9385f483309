"""Checks, before the first step, the evaluation metrics that a run decides by."""

from collections.abc import Collection
from dataclasses import replace

from twinstep import terminal
from twinstep.config.schema import Config
from twinstep.contracts.step import StepPlan
from twinstep.errors import UsageError, suggest
from twinstep.schedule.timeline import Timeline
from twinstep.steering.checks import refusal_of_test_metric
from twinstep.training.evaluation import Evaluation
from twinstep.training.evaluations import Evaluations

_KEEP_BEST = "checkpoint.keep_best"


def check_watched_metrics(
    evaluation: Evaluation, timeline: Timeline, logged: Collection[str]
) -> None:
    config, known = evaluation.config, {name for name in logged if name.startswith("eval")}
    watched = {k: v for k, v in config.deciding_metrics.items() if not v.startswith("train/")}
    watched |= {_KEEP_BEST: best} if (best := config.checkpoint.keep_best) else {}
    for key, name in watched.items():
        if not evaluation.data.val:
            raise UsageError(f"{key}={name}, but the data has no held-out examples.")
        if Evaluations(evaluation, evaluators=False).from_test_split(name):
            # A released command may keep its best checkpoint by a `val` that is a test split.
            if key != _KEEP_BEST or name.startswith("test"):
                raise UsageError(refusal_of_test_metric(key, name))
            terminal.warn(refusal_of_test_metric(key, name))
        if name not in known:
            known |= _metrics(evaluation, _plan_for(key, config, timeline), key, name)


def _plan_for(key: str, config: Config, timeline: Timeline) -> StepPlan:
    """Returns the plan of a step at which the metric of `key` is looked at."""
    group, *rest = key.split(".")
    counted = {"early_stop": config.early_stop.phases, "plateau": config.plateau.phases}
    named = rest[1:2] if group == "schedule" else counted.get(group, ())
    phases = timeline.possible_phases
    phase = next((each for each in phases if each.name in named), phases[-1])
    return replace(timeline.at(phase.end - 1), phase=phase, last=not config.eval.every)


def _metrics(evaluation: Evaluation, plan: StepPlan, key: str, name: str) -> set[str]:
    """Looks for a name in one batch, and then in a whole pass. Returns all that it has seen."""
    found = Evaluations(evaluation, evaluators=False).names_in_one_batch(plan)
    if name not in found:
        evaluations = Evaluations(evaluation)
        found = set(evaluations.run(plan, lasting=False))
        found.update(evaluations.run_quick(plan) if evaluation.config.eval.quick_every else ())
    if name not in found:
        raise UsageError(f"{key}={name} is not a metric. {suggest(name, sorted(found))}")
    return found
