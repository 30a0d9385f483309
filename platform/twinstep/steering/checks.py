"""Finds the mistakes in a run's steering that need no evaluation."""

import warnings
from itertools import islice

from twinstep.config.goals import direction_of
from twinstep.config.schema import Config
from twinstep.errors import UsageError, suggest
from twinstep.schedule.timeline import Timeline
from twinstep.steering.controllers import is_counted


def check_steering(config: Config, evaluates_each_epoch: bool) -> None:
    for key, metric in config.deciding_metrics.items():
        if metric.startswith("test"):
            raise UsageError(refusal_of_test_metric(key, metric))
        if metric.startswith("eval_quick"):
            raise UsageError(f"{key}={metric} is of a quick evaluation, which decides nothing.")
        if not (metric.startswith("train/") or config.eval.every or evaluates_each_epoch):
            raise UsageError(
                f"{key}={metric} needs evaluations during the run. Add eval.every=1epoch, or "
                "another interval."
            )
    phases = list(config.schedule.phases) or ["train"]
    for key, settings in {"early_stop": config.early_stop, "plateau": config.plateau}.items():
        _warn_of_direction(f"{key}.best_is", settings.best_is, settings.metric)
        for name in (each for each in settings.phases if each not in phases):
            raise UsageError(f"{key}.phases: there is no phase {name}. {suggest(name, phases)}")
    _warn_of_direction("checkpoint.best_is", config.checkpoint.best_is, config.checkpoint.keep_best)


def check_on_timeline(config: Config, timeline: Timeline) -> None:
    if config.plateau.metric:
        timeline.check_knob(config.plateau.knob, f"plateau.knob={config.plateau.knob}")
    every = timeline.interval(config.eval.every, "eval.every")
    has_fixed_course = not any(phase.until for phase in config.schedule.phases.values())
    for key, settings in {"early_stop": config.early_stop, "plateau": config.plateau}.items():
        if settings.metric and every and has_fixed_course and not config.debug:
            steps = range(every, timeline.steps, every)
            counted = (n for n in steps if is_counted(settings, timeline, n))
            if (count := len([*islice(counted, settings.patience + 1)])) <= settings.patience:
                warnings.warn(
                    f"{key}.patience={settings.patience} cannot run out, as only {count} "
                    "evaluations count before the last step. Evaluate more often, or lower it.",
                    stacklevel=1,
                )


def refusal_of_test_metric(key: str, metric: str) -> str:
    return (
        f"{key}={metric} is measured on the test split, which must not decide how a run trains. "
        "Use a metric of a validation split."
    )


def _warn_of_direction(key: str, best_is: str | None, metric: str | None) -> None:
    if metric and best_is and direction_of(metric) not in (None, best_is):
        better = "lower" if best_is == "min" else "higher"
        warnings.warn(f"{key}={best_is} takes a {better} {metric} to be better.", stacklevel=1)
