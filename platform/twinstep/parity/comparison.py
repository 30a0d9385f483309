"""Runs both twins through some steps of every phase, and evaluates them after each.

Left alone, two runs drift apart by rounding, and at once if a discrete choice falls differently. So
each step starts both twins from torch's state, and is compared on its own.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from twinstep.contracts.data import Batch
from twinstep.contracts.model import Definition
from twinstep.contracts.probe import Arrays
from twinstep.contracts.step import Phase, StepPlan
from twinstep.errors import listing
from twinstep.experiment.stages import Experiment
from twinstep.parity import differences, findings, held_out
from twinstep.parity.divergence import Finding
from twinstep.parity.pair import Pair
from twinstep.parity.readings import LIMITS, Key, Measured, Reading
from twinstep.parity.repetition import Measure, repeating
from twinstep.training.totals import means

_NO_TIE_EXPLAINS = 3e-2
"""Holds the difference in the loss that fails the comparison even if it does not repeat."""
_SEARCHED = 20
"""Is how many steps are searched for a use of idle parameters, for each one that is asked for."""


@dataclass(frozen=True)
class Outcome:
    steps: list[Measured] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    """Says where the twins disagree. It is empty if they agree."""
    drift: float | None = None
    """Holds the largest difference in the loss when each twin keeps its own state."""
    unchecked: list[str] = field(default_factory=list)
    """Says what could not be compared."""


class Comparison:
    def __init__(self, experiment: Experiment, twins: Mapping[str, Definition], steps: int) -> None:
        """Takes a definition for each backend, and the number of steps to compare in each phase."""
        self._timeline, self._batches = experiment.timeline, experiment.train_batches()
        self._count, self._pair = steps, Pair(experiment, twins)
        self._plans = [
            self._timeline.at(n) for each in self._timeline.phases for n in _spread(each, steps)
        ]
        self._held_out = held_out.batches_by_prefix(self._pair.leading, self._plans[0])
        self._steps: list[Measured] = []
        self._starts: dict[int, Arrays] = {}
        self._reached: set[str] = set()
        self._unchecked = [
            f"The phase {each.name} has no steps until an earlier one ends. Give that one a length."
            for each in self._timeline.possible_phases
            if each.start == each.end
        ]
        self._in_training: Finding | None = None
        self._in_evaluation: Finding | None = None

    def run(self) -> Outcome:
        pair = self._pair
        if unlike := findings.in_tensors(pair.torch.module_spec, pair.jax.module_spec):
            return Outcome(findings=[unlike])
        first = state = pair.first_state()
        for plan in self._plans:
            state = self._compare(plan, state)
        regular = list(self._steps)
        if not self._in_training and (failed := next(_failures(regular), None)):
            self._explain(*failed, self._starts[failed[0].plan.step])
        if not self._in_training:
            self._compare_idle_parameters(state)
        if not self._in_training:
            self._compare_evaluators(regular[-1], state)
        found = list(findings.in_settings(pair.torch, pair.jax))
        # A fault in training shows in evaluation too, where it needs no second explanation.
        if fault := self._in_training or self._in_evaluation:
            found.append(fault)
        steps = sorted(self._steps, key=lambda each: each.plan.step)
        return Outcome(
            steps, found, None if found else self._drift(first, regular), self._unchecked
        )

    def _compare(self, plan: StepPlan, state: Arrays) -> Arrays:
        """Compares a step and an evaluation after it, and returns torch's new state."""
        train, batch = partial(self._pair.train, plan), self._batches[plan.step]
        reading = train(state, batch)
        after = self._pair.torch.tensors()
        step = Measured(plan, reading.losses, reading.differences | {"evaluation": {}})
        self._reached |= reading.reached
        if exceeded(step):
            self._starts[plan.step] = {n: a for n, a in state.items() if n.startswith("model/")}
        if not self._in_training and (faults := self._faults(reading, train, state, batch)):
            self._explain(step, faults, state)
        for prefix, batches in self._held_out.items():
            evaluate = partial(self._pair.evaluate, plan, prefix)
            batch = batches[len(self._steps) % len(batches)]
            reading = self._evaluate(step, evaluate, "__call__", after, batch)
            step.differences["evaluation"] |= reading.differences["evaluation"]
        self._steps.append(step)
        return after

    def _faults(
        self, reading: Reading, measure: Measure, state: Arrays, batch: Batch
    ) -> dict[Key, float]:
        parameters = self._pair.torch.module_spec.parameters
        return repeating(reading.suspects, measure, state, batch, parameters)

    def _explain(self, step: Measured, faults: Mapping[Key, float], state: Arrays) -> None:
        traces = self._pair.calls(step.plan, None, state, self._batches[step.plan.step])
        self._in_training = findings.in_training(step, faults, traces)

    def _evaluate(
        self, step: Measured, measure: Measure, method: str, state: Arrays, batch: Batch
    ) -> Reading:
        reading, explained = measure(state, batch), self._in_training or self._in_evaluation
        if not explained and (faults := self._faults(reading, measure, state, batch)):
            traces = self._pair.calls(step.plan, method, state, batch)
            self._in_evaluation = findings.in_evaluation(step, faults, traces)
        return reading

    def _compare_idle_parameters(self, state: Arrays) -> None:
        """Looks for steps that use the parameters with no gradient so far, and compares those."""
        optimization, timeline = self._pair.leading.optimization, self._timeline

        def idle(phase: Phase) -> set[str]:
            stage = optimization.stages[phase.name]
            trained = (optimization.trained(update, stage) for update in stage.active)
            return {name for names in trained for name in names} - self._reached

        compared = {plan.step for plan in self._plans}
        for phase in timeline.phases:
            self._pair.load(state)
            for number in sorted(set(_spread(phase, _SEARCHED * self._count)) - compared):
                if self._in_training or not (wanted := idle(phase)):
                    break
                if wanted & self._pair.reaches(timeline.at(number), self._batches[number]):
                    self._compare(timeline.at(number), state)
        if not self._in_training and (left := set().union(*map(idle, timeline.phases))):
            self._unchecked.append(
                f"No step that was tried gives a gradient to {listing(sorted(left))}, in either "
                "twin. A larger --steps tries more."
            )

    def _compare_evaluators(self, last: Measured, state: Arrays) -> None:
        self._pair.load(state)
        calls, errors = held_out.evaluators_calls(self._pair.leading, last.plan)
        self._unchecked += [f"An evaluator failed before it called the twin. {e}" for e in errors]
        for method, batch in calls.items():
            self._evaluate(
                last, partial(self._pair.predict, last.plan, method), method, state, batch
            )

    def _drift(self, first: Arrays, steps: list[Measured]) -> float:
        self._pair.load(first)
        largest = 0.0
        for each in steps:
            own = means(self._pair.jax.step(self._batches[each.plan.step], each.plan)())
            losses = {name: pair[0] for name, pair in each.losses.items()}
            gaps = differences.of_numbers(losses, {name: own.get(name, 0.0) for name in losses})
            largest = max(largest, *gaps.values())
        return largest


def _spread(phase: Phase, count: int) -> list[int]:
    """Picks steps across a whole phase, since a knob may start at zero and hide a bug."""
    return sorted(set(np.linspace(phase.end - 1, phase.start, count).round().astype(int).tolist()))


def exceeded(step: Measured) -> list[str]:
    return [kind for kind, limit in LIMITS.items() if step.worst(kind) > limit]


def by_phase(steps: list[Measured]) -> dict[str, list[Measured]]:
    phases: dict[str, list[Measured]] = {}
    for each in steps:
        phases.setdefault(each.plan.phase.name, []).append(each)
    return phases


def typical(steps: list[Measured], kind: str) -> float:
    """Returns the smallest difference among the steps, or the second smallest of four or more.

    One step is passed over because it may have a weight or a knob at zero.
    """
    return sorted(each.worst(kind) for each in steps)[1 if len(steps) > 3 else 0]


def _failures(steps: list[Measured]) -> Iterator[tuple[Measured, dict[Key, float]]]:
    """Yields the steps that are too far or too often off for rounding, with what is off in them.

    This finds the faults that do not repeat after a nudge, such as one at an exact tie.
    """
    for some in by_phase(steps).values():
        kinds = [k for k in ("loss", "gradients", "weights") if typical(some, k) > LIMITS[k]]
        for each in some:
            if each.worst("loss") > _NO_TIE_EXPLAINS or set(kinds) & set(exceeded(each)):
                gaps = {(k, n): gap for k in LIMITS for n, gap in each.differences[k].items()}
                yield each, {key: gap for key, gap in gaps.items() if gap > LIMITS[key[0]]}
