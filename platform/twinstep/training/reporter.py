"""Sends results to the run's files, the terminal, trackers and callbacks. Only rank 0 writes."""

import contextlib
import math
import time
from collections.abc import Mapping
from typing import Any, Literal

from twinstep import terminal
from twinstep.config.schema import Config
from twinstep.contracts.optimizer_config import prefixed
from twinstep.contracts.outputs import Totals
from twinstep.contracts.seeding import seeded
from twinstep.contracts.step import StepPlan
from twinstep.errors import UsageError, suggest
from twinstep.runs import lifecycle
from twinstep.runs.folder import RunFolder
from twinstep.runs.media import save_picture, split_results
from twinstep.runs.metrics_log import MetricsLog, jsonable
from twinstep.trackers.dispatch import Trackers
from twinstep.training.progress import TrainingProgress

Ending = Literal["finished", "stopped", "interrupted", "failed"]

_SECONDS_BETWEEN_SUMMARIES = 5.0


class Reporter:
    """Reports nothing, as suits every rank but rank 0, which has a `MainReporter`."""

    writes = False

    def advance(self, plan: StepPlan, totals: Totals) -> None:
        """Passes one step's results to the progress bar and the callbacks."""

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Logs one line of metrics."""

    def evaluated(self, step: int, results: Mapping[str, Any]) -> None:
        """Logs an evaluation's numbers, and saves its pictures."""

    def has_evaluated(self, step: int) -> bool:
        return False

    def scores(self, metric: str | None) -> dict[int, float]:
        """Returns an evaluation metric's values, by step."""
        return {}

    def logged_until(self) -> int:
        """Returns the step of the last line of metrics."""
        return 0

    def sync(self) -> None:
        """Makes what was logged durable."""

    def close(self, ending: Ending, step: int, unlogged: Mapping[str, float]) -> None:
        """Records how the attempt ended, and closes the files and the trackers."""


class MainReporter(Reporter):
    writes = True

    def __init__(self, config: Config, run: RunFolder, start: int, steps: int) -> None:
        self._config, self._run, self._steps = config, run, steps
        with seeded(config.seed):
            self._callbacks = [each.build() for each in config.callbacks.values()]
        self._log = MetricsLog(run.metrics_file, start)
        self._summarised_at = -math.inf
        self._summarise(start)
        self._trackers = Trackers(config, run, start)
        self._progress = TrainingProgress(steps, config.schedule.batch_size)

    def advance(self, plan: StepPlan, totals: Totals) -> None:
        total, count = totals[prefixed(plan.phase.active[0], "loss")]
        self._progress.advance(plan.step + 1, plan.phase.name, total / count if count else 0.0)
        if self._callbacks:
            metrics = {n: t / c for n, (t, c) in totals.items() if c and not n.startswith("_")}
            for callback in self._callbacks:
                callback(plan.step + 1, metrics)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._log.append({"step": step, **jsonable(metrics)})
        self._trackers.send("log", step, dict(metrics))
        if time.monotonic() - self._summarised_at > _SECONDS_BETWEEN_SUMMARIES:
            self._summarise(step)
            self._summarised_at = time.monotonic()

    def _summarise(self, step: int) -> None:
        with self._run.editing() as state:
            state.step, state.metrics = step, self._log.latest

    def evaluated(self, step: int, results: Mapping[str, Any]) -> None:
        numbers, pictures = split_results(results)
        for name, pixels in pictures.items():
            path = save_picture(self._run.path / "media" / str(step), name, pixels)
            self._trackers.send("picture", step, name, path)
        self.log(step, numbers)
        if "eval/examples" not in numbers:
            return  # It was only a quick evaluation.
        if (best := self._config.checkpoint.keep_best) and best not in numbers:
            raise UsageError(
                f"checkpoint.keep_best={best} is not a metric. {suggest(best, numbers)}"
            )
        if step < self._steps:
            shown = [n for n in numbers if n.startswith("eval/") and n != "eval/examples"][:5]
            terminal.say(f"step {step}  " + "  ".join(f"{n} {numbers[n]:.4g}" for n in shown))

    def has_evaluated(self, step: int) -> bool:
        return step in self._log.evaluations

    def scores(self, metric: str | None) -> dict[int, float]:
        rows = list(self._log.evaluations.items())
        return {step: row[metric] for step, row in rows if metric and row.get(metric) is not None}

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
                state.step, state.metrics = step, metrics
        finally:
            self._trackers.close(ending, metrics)
