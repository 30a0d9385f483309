"""Reads each step's results a few steps late, so that the device is never left idle."""

import math
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from twinstep import terminal
from twinstep.config.schema import Config
from twinstep.contracts.data import Batch, Place
from twinstep.contracts.outputs import Totals
from twinstep.contracts.step import StepPlan
from twinstep.contracts.trainer import Pending
from twinstep.errors import RunError, listing
from twinstep.runs.state import DIVERGENCE
from twinstep.schedule.timeline import Timeline
from twinstep.training.reporter import Reporter
from twinstep.training.throughput import Throughput, Timing
from twinstep.training.totals import (
    BRANCHES_DIFFER,
    FLAGS,
    NO_GRADIENT,
    SAME_BRANCHES,
    STATISTICS_DIFFERED,
    add_to,
    means,
)

LAG = 2
"""Sets how many steps the host runs ahead of the results that it has seen."""


class Diverged(RunError):
    pass


@dataclass
class MetricState:
    """Holds the sums not yet logged, and the counts of skipped updates and damaged examples.

    It is saved with every checkpoint, so that a resumed run logs what an unbroken one would.
    """

    window: dict[str, list[float]] = field(default_factory=dict)
    not_finite: list[str] = field(default_factory=list)
    """Names the metrics that have had a value left out of the window."""
    skipped: int = 0
    streak: int = 0
    damaged: int | None = None


class Monitor:
    def __init__(
        self,
        config: Config,
        timeline: Timeline,
        reporter: Reporter,
        on_step: Callable[[StepPlan, Totals], None],
        summarise: Callable[[dict[str, float], str], dict[str, float]],
        metric_state: dict[str, Any],
        steps_per_epoch: int | None,
        alone: bool,
        throughput: Throughput,
    ) -> None:
        self._config, self._timeline, self._reporter = config, timeline, reporter
        self._on_step, self._summarise, self._alone = on_step, summarise, alone
        self._state = MetricState(**metric_state)
        self._steps_per_epoch, self.throughput = steps_per_epoch, throughput
        self._pending: deque[tuple[StepPlan, Place, Pending, Timing]] = deque()
        self._checked_phase: str | None = None
        self._timings: list[Timing] = []
        self.seconds_per_step = 0.0
        self.stop = False
        """Says whether the ranks have agreed to stop."""
        self.save = False
        """Says whether the ranks have agreed that a checkpoint is overdue."""

    def with_flags(self, batch: Batch, stop: bool, save: bool) -> Batch:
        """Adds this rank's stop and save flags to the batch, to be summed with the metrics.

        All ranks then learn of them at the same later step.
        """
        if self._alone:
            self.stop, self.save = stop, save
            return batch
        flags = zip(FLAGS, (stop, save), strict=True)
        return batch | {name: np.full_like(batch["weight"], flag) for name, flag in flags}

    def record(self, plan: StepPlan, place: Place, pending: Pending, timing: Timing) -> None:
        self._pending.append((plan, place, pending, timing))
        if len(self._pending) > LAG:
            self._settle(*self._pending.popleft())

    def catch_up(self) -> None:
        while self._pending:
            self._settle(*self._pending.popleft())

    def snapshot(self) -> dict[str, Any]:
        return asdict(self._state)

    def unlogged(self) -> dict[str, float]:
        """Returns the window's means. A metric with no finite value in it is not finite."""
        found = means(self._state.window)
        found |= {name: math.nan for name in self._state.not_finite if name not in found}
        metrics = self._summarise(found, "train")
        return {f"train/{name}": value for name, value in metrics.items()}

    def _settle(self, plan: StepPlan, place: Place, pending: Pending, timing: Timing) -> None:
        totals, done = pending(), plan.step + 1
        if not self._alone:
            self.stop |= totals["_stop"][0] > 0
            self.save |= totals["_save"][0] > 0
            self._check_ranks_agree(totals, done)
        self._add_to_window(totals)
        self._timings.append(timing)
        if "_damaged" in totals:
            self._state.damaged = (self._state.damaged or 0) + int(totals["_damaged"][0])
        if self._config.run.check_gradients:
            self._list_idle_parameters(plan, totals)
        failing = self._count_skips(plan, totals)
        if failing or done % self._config.log.every == 0 or done == self._timeline.steps:
            self._reporter.log(done, self._close_window(plan, place))
        self._reporter.advance(plan, totals)
        self._on_step(plan, totals)
        if failing:
            raise Diverged(f"{DIVERGENCE} {self._state.streak} times in a row, up to step {done}.")

    def _add_to_window(self, totals: Totals) -> None:
        logged = {name: pair for name, pair in totals.items() if not name.startswith("_")}
        finite = {name: pair for name, pair in logged.items() if math.isfinite(sum(pair))}
        add_to(self._state.window, finite)
        # A mean over no examples is absent, whatever its total is.
        left_out = (name for name, (_, count) in logged.items() if count and name not in finite)
        self._state.not_finite = sorted({*self._state.not_finite, *left_out})

    def _check_ranks_agree(self, totals: Totals, step: int) -> None:
        if totals.get(BRANCHES_DIFFER, (0, 0))[0]:
            raise RunError(f"The ranks used different parameters in step {step}. {SAME_BRANCHES}")
        if totals.get(STATISTICS_DIFFERED, (0, 0))[0]:
            warnings.warn(
                "The model updates buffers from each rank's own examples. After every step they "
                "get their mean over the ranks, or rank 0's value if they are whole numbers.",
                stacklevel=1,
            )

    def _count_skips(self, plan: StepPlan, totals: Totals) -> bool:
        skips = [totals[f"_skipped/{update}"] for update in plan.phase.active]
        self._state.skipped += sum(int(skipped) for skipped, _ in skips)
        diverged = any(diverged for _, diverged in skips)
        self._state.streak = self._state.streak + 1 if diverged else 0
        if self._state.streak == 1:
            terminal.warn(f"Step {plan.step + 1} was not finite, and its update was skipped.")
        return self._state.streak >= self._config.run.max_nonfinite

    def _close_window(self, plan: StepPlan, place: Place) -> dict[str, float]:
        knobs = self._timeline.rates(plan.phase.active) + self._timeline.scheduled
        row = self.unlogged() | {f"train/{knob}": plan.knobs[knob] for knob in knobs}
        row["train/examples"] = place.before + place.size
        row["train/epoch"] = place.epochs_done(self._steps_per_epoch)
        row |= {f"train/{name}": count for name, count in place.counts.items()}
        row["train/skipped"] = self._state.skipped
        if self._state.damaged is not None:
            row["train/damaged"] = self._state.damaged
        row |= self.throughput.metrics(self._timings)
        self.seconds_per_step = row["time/step"]
        self._state.window, self._state.not_finite, self._timings = {}, [], []
        return row

    def _list_idle_parameters(self, plan: StepPlan, totals: Totals) -> None:
        if plan.phase.name != self._checked_phase:
            self._checked_phase = plan.phase.name
            idle = [
                name.removeprefix(NO_GRADIENT)
                for name, (size, _) in totals.items()
                if name.startswith(NO_GRADIENT) and size == 0
            ]
            found = listing(idle, len(idle)) or "none"
            terminal.say(f"Parameters with no gradient at step {plan.step + 1}: {found}")
