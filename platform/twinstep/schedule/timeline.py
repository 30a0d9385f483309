"""Lays a schedule out on steps. It changes only when a run's decisions change its course."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping

from twinstep.config.curves import Curve
from twinstep.config.lengths import REST, Length
from twinstep.config.optimizer import OptimizerConfig
from twinstep.config.schema import PhaseConfig, ScheduleConfig
from twinstep.contracts.optimizer_config import GROUP_KNOBS, OWN, group_knob, prefixed
from twinstep.contracts.step import Phase, StepPlan
from twinstep.errors import UsageError, suggest
from twinstep.schedule.curves import Segment

MULTIPLIERS = ("lr", "weight_decay", "clip")
"""Names the knobs that every update has. Each scales the optimizer's setting of the same name."""


class Timeline:
    def __init__(
        self,
        schedule: ScheduleConfig,
        optimizer: OptimizerConfig,
        model_knobs: Mapping[str, float],
        steps_per_epoch: Callable[[], int],
        kept_lengths: Mapping[str, int] | None = None,
    ) -> None:
        """Lays the schedule out. `kept_lengths` pins the finished phases of an extended run."""
        self._optimizer = optimizer
        self._steps_per_epoch = steps_per_epoch
        self.steps = self._planned = max(1, round(self._exact(schedule.steps)))
        self._written = schedule.phases or {"train": PhaseConfig()}
        self._rounds = schedule.rounding == "nearest"
        lengths = self._with_kept(kept_lengths or {})
        self._bounds = self._find_bounds(lengths, bool(kept_lengths))
        self._elastic = self._find_elastic(lengths)
        self.possible_phases = self._lay_out()
        """Lists the phases that have steps, or may get them when an earlier one ends early."""
        self._scales = {
            prefixed(name, knob): getattr(rule, knob) or 0.0
            for name, rule in optimizer.rules.items()
            for knob in MULTIPLIERS
        }
        self._follows: dict[str, str] = {}
        """Maps each knob of a group to its update's, which multiplies it."""
        for name, rule in optimizer.rules.items():
            for group, knob in itertools.product(rule.groups, GROUP_KNOBS):
                own = group_knob(name, group, knob)
                self._scales[own] = getattr(rule.of_group(group), knob)
                self._follows[own] = prefixed(name, knob)
        initial = dict.fromkeys(self._scales, 1.0) | dict(model_knobs)
        self._segments = {knob: [_constant(value, 0)] for knob, value in initial.items()}
        for name, phase in self._written.items():
            for knob in phase.knobs:
                self.check_knob(knob, f"schedule.phases.{name}.knobs.{knob}")
        self._placed: dict[str, list[str]] = {}
        self._spans: dict[str, float] = {}
        """Holds the lengths that the curves of phases which ended early were laid over."""
        self._place_curves(list(self._written))
        self._factors: list[tuple[int, str, float]] = []

    @property
    def phases(self) -> list[Phase]:
        return [phase for phase in self.possible_phases if phase.end > phase.start]

    @property
    def scheduled(self) -> list[str]:
        """Names the knobs that a phase or a decision changes."""
        scaled = {knob for _, knob, _ in self._factors}
        return [k for k, segments in self._segments.items() if len(segments) > 1 or k in scaled]

    def at(self, step: int) -> StepPlan:
        """Returns the `StepPlan` that follows `step` completed steps.

        Its `lr`, `weight_decay` and `clip` are absolute values, and no longer multipliers.
        """
        phases = self.phases
        phase = next((each for each in phases if step < each.end), phases[-1])
        knobs = {knob: _value(segments, step) for knob, segments in self._segments.items()}
        for since, knob, factor in self._factors:
            knobs[knob] *= factor if step >= since else 1.0
        knobs |= {own: knobs[own] * knobs[shared] for own, shared in self._follows.items()}
        knobs |= {knob: knobs[knob] * scale for knob, scale in self._scales.items()}
        return StepPlan(step, phase, knobs, last=step + 1 >= self.steps)

    def scale(self, knob: str, factor: float, step: int) -> None:
        """Multiplies a knob in all steps that follow `step` completed ones."""
        self._factors.append((step, knob, factor))

    def span(self, phase: str) -> float:
        """Returns the length that a phase's curves are laid over."""
        start, end = self._bounds[phase]
        return self._spans.get(phase, end - start)

    def end_phase(self, step: int, span: float | None = None) -> None:
        """Ends a phase after `step` completed steps, and moves the later ones forward.

        The next phase whose length is `rest` gets the steps that are saved. Without one, the run
        becomes shorter. The phase's curves keep their course. An extended run gives the `span`
        that they had, since it lays out the phase as long as it really was.
        """
        phase, names = self.at(step - 1).phase, list(self._written)
        saved, later = phase.end - step, names[names.index(phase.name) + 1 :]
        self._spans[phase.name] = span or self.span(phase.name)
        start, end = self._bounds[phase.name]
        self._bounds[phase.name] = start, end - saved
        for name in later:
            start, end = self._bounds[name]
            left = 0 if name in self._elastic else saved
            self._bounds[name], saved = (start - saved, end - left), left
        self.steps -= saved
        self.possible_phases = self._lay_out()
        self._place_curves([phase.name, *later] if span else later)

    def check_knob(self, knob: str, key: str) -> None:
        """Raises `UsageError` unless changing `knob`, as `key` asks, would have an effect."""
        if knob not in self._segments:
            raise UsageError(f"{key} is not a knob of this run. {suggest(knob, self._segments)}")
        if knob in ("lr", "weight_decay") and self._optimizer.name == OWN:
            raise UsageError(
                f"{key} has no effect on the model's own optimizer. Give the model a "
                "scheduler, or replace its optimizer with optimizer=adamw."
            )
        rules = self._optimizer.rules.items()
        if any(knob == prefixed(name, "clip") and not rule.clip for name, rule in rules):
            raise UsageError(f"{key} multiplies the optimizer's clip, which is not set.")

    def rates(self, updates: Iterable[str]) -> list[str]:
        """Names the rates of updates and their groups. A model's own optimizer has no such knob."""
        rules = self._optimizer.rules
        named = (each for each in updates if rules[each].name != OWN)
        return [group_knob(each, g, "lr") for each in named for g in (None, *rules[each].groups)]

    def interval(self, length: Length | None, key: str) -> int | None:
        """Converts the interval between recurring events to steps."""
        if length is not None and not length.amount:
            raise UsageError(f"{key}={length} should be more than nothing. Use null for never.")
        return None if length is None else max(1, round(self._exact(length)))

    def in_steps(self, length: Length) -> int:
        return round(self._exact(length))

    def _exact(self, length: Length) -> float:
        if length.unit == "epochs":
            return length.amount * self._steps_per_epoch()
        if length.unit == "%":
            return max(1, length.amount * self._planned / 100) if length.amount else 0
        return length.amount

    def _with_kept(self, kept: Mapping[str, int]) -> dict[str, Length]:
        written = {name: phase.length for name, phase in self._written.items()}
        written |= {name: Length(kept[name], "steps") for name in written if name in kept}
        if kept and REST not in written.values():
            written[list(written)[-1]] = REST
        return written

    def _lengths(self, written: Mapping[str, Length]) -> dict[str, float]:
        elastic = [name for name, length in written.items() if length == REST]
        if not all(self._written[name].until for name in elastic[:-1]):
            raise UsageError(
                f"schedule.phases: only one length can be rest, not {elastic}, unless the earlier "
                "ones have `until`."
            )
        lengths = {name: self._exact(length) for name, length in written.items()}
        taken = round(sum(lengths.values()))
        if taken > self.steps or (taken < self.steps and not elastic):
            parts = ", ".join(f"{name} {round(n)}" for name, n in lengths.items() if n)
            mend = "shorten a phase" if taken > self.steps else "give one phase the length rest"
            raise UsageError(
                f"schedule.phases take {taken} steps ({parts}), but schedule.steps is "
                f"{self.steps}. Use schedule.steps={taken}, or {mend}."
            )
        return lengths | {name: max(0, self.steps - sum(lengths.values())) for name in elastic[:1]}

    def _find_bounds(
        self, lengths: Mapping[str, Length], kept: bool
    ) -> dict[str, tuple[float, float]]:
        # Kept lengths are whole steps, so unrounded bounds must fall just before their ends.
        bounds, start, reached = {}, 0.0, -0.5 if kept and not self._rounds else 0.0
        for name, length in self._lengths(lengths).items():
            reached += length
            # Ends are rounded, not lengths, so that shares always add up to the run.
            end = min(self.steps, int(reached + 0.5 + 1e-9) if self._rounds else round(reached, 9))
            bounds[name], start = (start, end), end
        return bounds

    def _find_elastic(self, lengths: Mapping[str, Length]) -> list[str]:
        """Names the phases that take up the steps which an earlier phase saves."""
        elastic, follows_until = [], False
        for name, length in lengths.items():
            start, end = map(self._first_step, self._bounds[name])
            if length == REST and (end > start or follows_until):
                elastic.append(name)
            follows_until |= self._written[name].until is not None
        return elastic

    def _first_step(self, bound: float) -> int:
        """Returns the first step of a phase that starts at `bound`.

        Without rounding, a step on the bound stays in the earlier phase, as no curve has moved yet.
        """
        return int(bound) if self._rounds or not bound else min(self.steps, math.floor(bound) + 1)

    def _lay_out(self) -> list[Phase]:
        updates = self._optimizer.rules
        waiting = {update for phase in self._written.values() for update in phase.start}
        phases = []
        for name, written in self._written.items():
            for update in set(written.start) - set(updates):
                raise UsageError(
                    f"schedule.phases.{name}.start names {update}, which is not an update. "
                    + suggest(update, updates)
                )
            waiting -= set(written.start)
            start, end = map(self._first_step, self._bounds[name])
            active = tuple(update for update in updates if update not in waiting)
            if end > start or name in self._elastic:
                if not active:
                    raise UsageError(f"schedule.phases.{name} comes before any update starts.")
                phases.append(Phase(name, start, end, written.freeze, active))
        return phases

    def _place_curves(self, phases: list[str]) -> None:
        """Places the curves of the last phases, in the place of those that they had."""
        for name in phases:
            for knob in self._placed.pop(name, ()):
                self._segments[knob].pop()
        # Without rounding, a phase may fall between two steps, and its curves still count.
        counted = {phase.name for phase in self.phases} if self._rounds else self._written
        for name in (each for each in phases if each in counted):
            start, knobs = self._bounds[name][0], self._written[name].knobs
            for knob, curve in knobs.items():
                segments = self._segments[knob]
                if isinstance(curve, Curve):
                    segments.append(self._segment(knob, curve, name, segments[-1].at(start)))
                else:
                    segments.append(_constant(curve, self._first_step(start)))
            self._placed[name] = list(knobs)

    def _segment(self, knob: str, curve: Curve, phase: str, current: float) -> Segment:
        start = self._bounds[phase][0]

        def steps(length: Length) -> float:
            exact = self.steps - start if length == REST else self._exact(length)
            return round(exact) if self._rounds else exact

        first = current - (curve.plus or 0) if curve.from_ is None else curve.from_
        if curve.shape == "exponential" and first * (curve.to or 0) <= 0:
            raise UsageError(
                f"schedule.phases.{phase}.knobs.{knob}: an exponential curve cannot go "
                f"from {first} to {curve.to}. Both ends need the same sign, and neither can be 0."
            )
        span = steps(curve.over) if curve.over else self.span(phase)
        span = max(0, span + (curve.stretch or 0))
        stair = max(1, steps(curve.every)) if curve.every else 1
        step = self._first_step(start)
        return Segment(curve, step, first, span, stair, lead=step - start)


def _constant(value: float, start: int) -> Segment:
    return Segment(Curve(shape="constant", to=value), start, value, 0, 1)


def _value(segments: list[Segment], step: int) -> float:
    return next(each for each in reversed(segments) if each.start <= step).at(step)
