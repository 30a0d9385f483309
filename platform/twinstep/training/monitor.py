"""Follows the steps' results from a short distance, so that the device is never left idle."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from twinstep import terminal
from twinstep.config.schema import Config
from twinstep.data.dataset import Batch
from twinstep.errors import RunError, listing
from twinstep.model.outputs import Totals
from twinstep.schedule.timeline import Plan, Timeline, prefixed
from twinstep.training.backend import Pending
from twinstep.training.pace import Pace, Timing
from twinstep.training.reporter import Reporter
from twinstep.training.verdict import VOTES

LAG = 2
"""How many steps the host runs ahead of the results it has seen."""
NO_GRADIENT = "_no_gradient/"


class Diverged(RunError):
    pass


@dataclass
class Tally:
    """Saved with every checkpoint, so that a resumed run logs what an unbroken one would."""

    window: dict[str, list[float]] = field(default_factory=dict)
    skipped: int = 0
    streak: int = 0
    damaged: int | None = None


def means(totals: Totals | dict[str, list[float]]) -> dict[str, float]:
    return {
        name: total / count
        for name, (total, count) in totals.items()
        if count and not name.startswith("_")
    }


def add_to(window: dict[str, list[float]], totals: Totals) -> None:
    for name, (total, count) in totals.items():
        sums = window.setdefault(name, [0.0, 0.0])
        sums[0] += total
        sums[1] += count


class Monitor:
    def __init__(
        self,
        config: Config,
        timeline: Timeline,
        reporter: Reporter,
        summarise: Callable[[dict[str, float], str], dict[str, float]],
        tally: dict[str, Any],
        steps_per_epoch: int,
        alone: bool,
        pace: Pace,
    ) -> None:
        self._config, self._timeline, self._reporter = config, timeline, reporter
        self._summarise, self._tally, self._alone = summarise, Tally(**tally), alone
        self._steps_per_epoch, self.pace = steps_per_epoch, pace
        self._pending: deque[tuple[Plan, Pending, Timing]] = deque()
        self._checked_phase: str | None = None
        self._timings: list[Timing] = []
        self.seconds_per_step = 0.0
        self.stop = False
        """Whether the ranks have agreed to stop."""
        self.save = False
        """Whether the ranks have agreed that a checkpoint is overdue."""

    def vote(self, batch: Batch, stop: bool, save: bool) -> Batch:
        """Puts this rank's wishes in the batch. All ranks learn of them at the same later step."""
        if self._alone:
            self.stop, self.save = stop, save
            return batch
        wishes = zip(VOTES, (stop, save), strict=True)
        return batch | {name: np.full_like(batch["weight"], wish) for name, wish in wishes}

    def record(self, plan: Plan, pending: Pending, timing: Timing) -> None:
        self._pending.append((plan, pending, timing))
        if len(self._pending) > LAG:
            self._settle(*self._pending.popleft())

    def catch_up(self) -> None:
        while self._pending:
            self._settle(*self._pending.popleft())

    def snapshot(self) -> dict[str, Any]:
        return asdict(self._tally)

    def unlogged(self) -> dict[str, float]:
        metrics = self._summarise(means(self._tally.window), "train")
        return {f"train/{name}": value for name, value in metrics.items()}

    def _settle(self, plan: Plan, pending: Pending, timing: Timing) -> None:
        totals, done = pending(), plan.step + 1
        if not self._alone:
            self.stop |= totals["_stop"][0] > 0
            self.save |= totals["_save"][0] > 0
        add_to(self._tally.window, {n: pair for n, pair in totals.items() if _loggable(n, pair)})
        self._timings.append(timing)
        if "_damaged" in totals:
            self._tally.damaged = (self._tally.damaged or 0) + int(totals["_damaged"][0])
        if self._config.run.check_gradients:
            self._list_idle_parameters(plan, totals)
        failing = self._count_skips(plan, totals)
        if failing or done % self._config.log.every == 0 or done == self._timeline.steps:
            self._reporter.log(done, self._close_window(plan))
        self._reporter.advance(plan, totals)
        if failing:
            raise Diverged(
                f"The loss or its gradient was not finite {self._tally.streak} times in a row, "
                f"up to step {done}."
            )

    def _count_skips(self, plan: Plan, totals: Totals) -> bool:
        skips = [totals[f"_skipped/{update}"] for update in plan.phase.active]
        self._tally.skipped += sum(int(skipped) for skipped, _ in skips)
        diverged = any(diverged for _, diverged in skips)
        self._tally.streak = self._tally.streak + 1 if diverged else 0
        if self._tally.streak == 1:
            terminal.warn(f"Step {plan.step + 1} was not finite, and its update was skipped.")
        return self._tally.streak >= self._config.run.max_nonfinite

    def _close_window(self, plan: Plan) -> dict[str, float]:
        knobs = [prefixed(update, "lr") for update in plan.phase.active] + self._timeline.scheduled
        row = self.unlogged() | {f"train/{knob}": plan.knobs[knob] for knob in knobs}
        row["train/examples"] = (plan.step + 1) * self._config.schedule.batch_size
        row["train/epoch"] = (plan.step + 1) / self._steps_per_epoch
        row["train/skipped"] = self._tally.skipped
        if self._tally.damaged is not None:
            row["train/damaged"] = self._tally.damaged
        row |= self.pace.metrics(self._timings)
        self.seconds_per_step = row["time/step"]
        self._tally.window, self._timings = {}, []
        return row

    def _list_idle_parameters(self, plan: Plan, totals: Totals) -> None:
        if plan.phase.name != self._checked_phase:
            self._checked_phase = plan.phase.name
            idle = [
                name.removeprefix(NO_GRADIENT)
                for name, (size, _) in totals.items()
                if name.startswith(NO_GRADIENT) and size == 0
            ]
            found = listing(idle, len(idle)) or "none"
            terminal.say(f"Parameters with no gradient at step {plan.step + 1}: {found}")


def _loggable(name: str, pair: tuple[float, float]) -> bool:
    return not name.startswith("_") and math.isfinite(pair[0] + pair[1])
