"""Sends results to the run's files, the terminal and trackers. Only rank 0 writes."""

import contextlib
import math
import time
from collections.abc import Collection, Mapping
from typing import Any

from twinstep import terminal
from twinstep.config.schema import Config
from twinstep.contracts.events import Ending
from twinstep.contracts.optimizer_config import prefixed
from twinstep.contracts.outputs import Totals
from twinstep.contracts.step import StepPlan
from twinstep.errors import UsageError, suggest
from twinstep.runs import lifecycle
from twinstep.runs.folder import RunFolder
from twinstep.runs.media import save_medium, show_texts, split_results
from twinstep.runs.metrics_log import MetricsLog, Row, jsonable
from twinstep.runs.state import RunState
from twinstep.schedule.timeline import Timeline
from twinstep.steering.controllers import is_counted
from twinstep.steering.decision_log import DecisionLog
from twinstep.trackers.dispatch import Trackers
from twinstep.training.progress import TrainingProgress

_SECONDS_BETWEEN_SUMMARIES = 5.0


class Reporter:
    """Reports nothing, as suits every rank but rank 0, which has a `MainReporter`."""

    writes = False

    def advance(self, plan: StepPlan, totals: Totals) -> None:
        """Passes one step's results to the progress bar."""

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Logs one line of metrics."""

    def evaluated(self, step: int, results: Mapping[str, Any]) -> None:
        """Logs those of an evaluation's numbers that are new, and saves its media."""

    def evaluation(self, step: int) -> Row:
        """Returns what was logged of the evaluation at a step, if there was one."""
        return {}

    def best_among(self, steps: Collection[int]) -> int | None:
        """Returns the step whose evaluation is best, if the run keeps its best."""
        return None

    def logged_until(self) -> int:
        """Returns the step of the last line of metrics."""
        return 0

    def sync(self) -> None:
        """Makes what was logged durable."""

    def close(self, ending: Ending, step: int, unlogged: Mapping[str, float]) -> None:
        """Records how the attempt ended, and closes the files and the trackers."""


class MainReporter(Reporter):
    writes = True

    def __init__(
        self, config: Config, run: RunFolder, start: int, timeline: Timeline, decisions: DecisionLog
    ) -> None:
        self._config, self._run, self._timeline, self._decisions = config, run, timeline, decisions
        self._log = MetricsLog(run.metrics_file, start)
        self._scores: dict[int, float] = {}
        for step in self._log.evaluations:
            self._score(step)
        self._summarised_at = -math.inf
        self._summarise(start)
        self._trackers = Trackers(config, run, start)
        self._progress = TrainingProgress(config.schedule.batch_size)

    def advance(self, plan: StepPlan, totals: Totals) -> None:
        total, count = totals[prefixed(plan.phase.active[0], "loss")]
        loss = total / count if count else 0.0
        self._progress.advance(plan.step + 1, self._timeline.steps, plan.phase.name, loss)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._log.append({"step": step, **jsonable(metrics)})
        self._trackers.send("log", step, dict(metrics))
        if time.monotonic() - self._summarised_at > _SECONDS_BETWEEN_SUMMARIES:
            self._summarise(step)
            self._summarised_at = time.monotonic()

    def _summarise(self, step: int) -> None:
        with self._run.editing() as state:
            self._record(state, step, self._log.latest)

    def _record(self, state: RunState, step: int, metrics: Row) -> None:
        state.step, state.steps, state.metrics = step, self._timeline.steps, metrics
        state.phases, state.decisions = self._decisions.spans(), self._decisions.snapshot()
        state.best = None
        if (goal := self._config.best) and (best := self.best_among(self._scores)):
            state.best = {"metric": goal.metric, "step": best, "value": self._scores[best]}

    def _score(self, step: int) -> None:
        config, goal = self._config, self._config.best
        value = self.evaluation(step).get(goal.metric) if goal else None
        counts = config.checkpoint.keep_best or is_counted(config.early_stop, self._timeline, step)
        if value is not None and counts:
            self._scores[step] = value

    def evaluated(self, step: int, results: Mapping[str, Any]) -> None:
        numbers, media = split_results(results)
        for name, medium in media.items():
            path = save_medium(self._run.path / "media" / str(step), name, medium)
            self._trackers.send("text" if isinstance(medium, str) else "picture", step, name, path)
        show_texts(media)
        logged = self.evaluation(step)
        if new := {name: value for name, value in numbers.items() if name not in logged}:
            self.log(step, new)
        self._score(step)
        if self.best_among(self._scores) == step:
            self._summarise(step)  # `--step best` reads it, also if the run is then killed.
        if "eval/examples" not in new:
            return  # It was only a quick evaluation, or an addition.
        if (best := self._config.checkpoint.keep_best) and best not in numbers:
            raise UsageError(
                f"checkpoint.keep_best={best} is not a metric. {suggest(best, numbers)}"
            )
        if step < self._timeline.steps:
            usual = [n for n in numbers if n.startswith("eval/") and n != "eval/examples"][:5]
            main = [n for n in self._config.main_metrics if n in numbers] or usual
            deciding = [n for n in self._config.deciding_metrics.values() if n in numbers]
            shown = dict.fromkeys([*main, *deciding])
            terminal.say(f"step {step}  " + "  ".join(f"{n} {numbers[n]:.4g}" for n in shown))

    def evaluation(self, step: int) -> Row:
        return self._log.evaluations.get(step, {})

    def best_among(self, steps: Collection[int]) -> int | None:
        scores = {step: self._scores[step] for step in steps if step in self._scores}
        return self._config.best.best_step(scores) if self._config.best and scores else None

    def logged_until(self) -> int:
        return self._log.last_step

    def sync(self) -> None:
        self._log.sync()

    def close(self, ending: Ending, step: int, unlogged: Mapping[str, float]) -> None:
        self._progress.close()
        self._log.close()
        metrics = self._log.latest | jsonable(unlogged)
        try:
            # On a full disk, this write's error must not hide the one that ended the run.
            with (
                contextlib.suppress(*[OSError] * (ending == "failed")),
                lifecycle.ending(
                    self._run, "stopped" if ending == "interrupted" else ending
                ) as state,
            ):
                self._record(state, step, metrics)
                if ending == "finished":
                    state.stopped_early = self._decisions.why_stopped()
        finally:
            self._trackers.close(ending, metrics)
