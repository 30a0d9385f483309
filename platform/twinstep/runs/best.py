"""Finds a run's best step, for `--step best`. It reads only the run's folder."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from twinstep.config.goals import Goal, direction_of
from twinstep.errors import UsageError, listing
from twinstep.runs.checkpoints import FolderStore
from twinstep.runs.folder import RunFolder
from twinstep.runs.metrics_log import read_rows

Step = int | Literal["best"] | None
"""Chooses a checkpoint: by its step, the `best`, or with None the newest."""

_USUAL = "eval/loss", "eval/val_loss", "eval/val/loss"
"""Lists the names of the validation loss. A `LightningModule` tends to log one of the last two."""


@dataclass(frozen=True)
class Best:
    step: int
    metric: str
    value: float
    reason: str
    """Says in a sentence why this is the best step."""

    @property
    def weights(self) -> str:
        """Names the weights that the metric was measured on."""
        return "ema" if self.metric.partition("/")[0].split("_")[1:2] == ["ema"] else "raw"


def find_best(run: RunFolder) -> Best:
    """Returns the step with the best finite score. It must still have its checkpoint."""
    rows, saved = list(read_rows(run.metrics_file)), FolderStore(run).all()
    goal, origin = _goal(run, {key for row in rows for key in row})
    metric = goal.metric
    scores = {row["step"]: row[metric] for row in rows if row.get(metric) is not None}
    if not scores:
        raise UsageError(f"{run} has no best step, because {metric} was never finite.")
    if not (scores := _counted(run, scores)):
        raise UsageError(f"{run} has no best step, because early_stop has counted no evaluation.")
    step = goal.best_step(scores)
    # An equal score is no second best.
    step = min((each for each in saved if scores.get(each) == scores[step]), default=step)
    extreme = "lowest" if goal.best_is == "min" else "highest"
    reason = (
        f"The best step of {run} is {step}: {metric} is {scores[step]:.5g} there, which is the "
        f"{extreme}. {origin}."
    )
    if step not in saved:
        kept = (f"{n} ({scores[n]:.5g})" if n in scores else n for n in sorted(saved))
        raise UsageError(
            f"{reason} That step has no checkpoint. Choose one with --step from: "
            f"{listing(kept) or 'none'}. Training with checkpoint.keep_best={metric} keeps it."
        )
    return Best(step, metric, scores[step], reason)


def _counted(run: RunFolder, scores: dict[int, float]) -> dict[int, float]:
    """Leaves out the evaluations that `early_stop.after` and `early_stop.phases` pass over."""
    config, state = run.stored_config(), run.state()
    watch = config.get("early_stop", {})
    phases = watch.get("phases", ())
    if config["checkpoint"]["keep_best"] or not (watch.get("after") or phases):
        return scores
    # The summary's best was counted and beats all before it, but the log may have gone further.
    first = state.best["step"] if state.best else math.inf
    spans = [span for name, span in state.phases.items() if name in phases] or [(0, max(scores))]
    return {n: v for n, v in scores.items() if n >= first and any(a < n <= b for a, b in spans)}


def _goal(run: RunFolder, logged: Collection[str]) -> tuple[Goal, str]:
    config, state = run.stored_config(), run.state()
    if declared := _declared(config):
        candidates = [declared]
    else:
        candidates = [each for each in _implied(config) if each[0].metric in logged]
    if not (untainted := [each for each in candidates if not state.is_on_test(each[0].metric)]):
        if not candidates:
            raise UsageError(
                f"{run} has no best step, because it has logged neither eval/loss nor a main "
                "metric with a known direction. Give --step N, or train with checkpoint.keep_best."
            )
        raise UsageError(
            f"{candidates[0][0].metric} of {run} was measured on the test split, so it must not "
            "choose a checkpoint. Leave out --step, or train with a validation split."
        )
    goal, origin = untainted[0]
    if goal.metric not in logged:
        raise UsageError(f"{run} has no best step, because it has not yet logged {goal.metric}.")
    return goal, origin


def _declared(config: dict[str, Any]) -> tuple[Goal, str] | None:
    """Returns `Config.best` without building the config, which would import the run's classes."""
    for group, key in (("checkpoint", "keep_best"), ("early_stop", "metric")):
        if metric := config.get(group, {}).get(key):
            goal = Goal(metric, config[group]["best_is"] or direction_of(metric) or "min")
            return goal, f"That metric comes from {group}.{key}"
    return None


def _implied(config: dict[str, Any]) -> Iterator[tuple[Goal, str]]:
    for metric in config.get("main_metrics", ()):
        if best_is := direction_of(metric):
            yield Goal(metric, best_is), "That metric comes from main_metrics"
    for metric in _USUAL:
        yield Goal(metric, "min"), "The run names no other metric to go by"
