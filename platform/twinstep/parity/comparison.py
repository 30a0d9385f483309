"""Runs both twins through some steps of every phase.

Left alone, two runs drift apart by rounding, and at once if a discrete choice falls differently. So
each step starts both twins from torch's state, and is compared on its own.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from twinstep.contracts.backend import backend_module
from twinstep.contracts.model import Definition
from twinstep.contracts.optimization import ModuleSpec
from twinstep.contracts.optimizer_config import prefixed
from twinstep.contracts.probe import Arrays, Probe
from twinstep.contracts.step import Phase, StepPlan
from twinstep.contracts.tensors import Lazy, Tensors
from twinstep.errors import listing
from twinstep.experiment.stages import Experiment
from twinstep.parity import differences, divergence
from twinstep.parity.divergence import Finding
from twinstep.training.totals import means

LIMITS = {"loss": 3e-6, "gradients": 1e-4, "weights": 1e-2}
_NO_TIE_EXPLAINS = 3e-2
"""Is the difference in the loss that fails the comparison even if only one step shows it."""


@dataclass(frozen=True)
class Measured:
    plan: StepPlan
    losses: dict[str, tuple[float, float]]
    """Holds Lightning's and JAX's loss for each update."""
    differences: dict[str, dict[str, float]]
    """Holds relative differences by name, for each kind in `LIMITS` and for the other `metrics`."""

    def worst(self, kind: str) -> float:
        return max(self.differences[kind].values(), default=0.0)


@dataclass(frozen=True)
class Outcome:
    steps: list[Measured] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    """Says where the twins disagree. It is empty if they agree."""
    drift: float | None = None
    """Is the largest difference in the loss when each twin keeps its own state."""


class _Probed(Experiment):
    """Replaces an experiment's trainer by a probe of one backend's twin."""

    def __init__(self, original: Experiment, backend: str, twin: Definition) -> None:
        settings = replace(original.config.backend, name=backend)  # type: ignore[arg-type]
        super().__init__(replace(original.config, backend=settings))
        self.data, self.model, self._twin = original.data, original.model, twin

    @cached_property
    def trainer(self) -> Probe:
        kind = backend_module(self.config.backend.name, "probe").Probe
        probe: Probe = kind(replace(self._trainer_spec(), definition=self._twin), self.backend)
        return probe


class Comparison:
    def __init__(self, experiment: Experiment, twins: Mapping[str, Definition], steps: int) -> None:
        """Takes a definition for each backend, and the number of steps to compare in each phase."""
        timeline, self._batches = experiment.timeline, experiment.train_batches()
        self._plans = [timeline.at(n) for each in timeline.phases for n in _spread(each, steps)]
        self._leading = _Probed(experiment, "lightning", twins["lightning"])
        self._torch, self._jax = (
            self._leading.trainer,
            _Probed(experiment, "jax", twins["jax"]).trainer,
        )

    def run(self) -> Outcome:
        if unlike := _unlike(self._torch.module_spec, self._jax.module_spec):
            return Outcome(findings=[unlike])
        self._optimization, self._fixed = self._leading.optimization, self._leading.fixed_state()
        self._torch.load(self._optimization, self._leading.initial_state() | self._fixed)
        first = state = self._torch.tensors()
        steps: list[Measured] = []
        suspects: dict[int, Arrays] = {}
        for plan in self._plans:
            measured, after = self._step(plan, state)
            steps.append(measured)
            if exceeded(measured):
                suspects[plan.step] = {n: a for n, a in state.items() if n.startswith("model/")}
            state = after
        findings = list(self._unlike_epsilons())
        if failed := next(_failures(steps), None):
            findings.append(self._locate(failed, suspects[failed.plan.step]))
        return Outcome(steps, findings, None if findings else self._drift(first, steps))

    def _stored(self, state: Arrays) -> Tensors:
        return {name: Lazy.of(array) for name, array in state.items()} | self._fixed

    def _step(self, plan: StepPlan, before: Arrays) -> tuple[Measured, Arrays]:
        self._jax.load(self._optimization, self._stored(before))
        probes, batch = (self._torch, self._jax), self._batches[plan.step]
        one, other = (means(each.step(dict(batch), plan)()) for each in probes)
        gradients = self._unclipped(self._torch, one, plan), self._unclipped(self._jax, other, plan)
        after = self._torch.tensors()
        losses = [prefixed(update, "loss") for update in plan.phase.active]
        metrics = differences.of_numbers(one, other)
        for update in plan.phase.active:
            del metrics[prefixed(update, "grad_norm")]
        found = {
            "loss": {name: metrics.pop(name, 0.0) for name in losses},
            "gradients": differences.of_tensors(*gradients),
            "weights": differences.of_changes(before, after, self._jax.tensors(), gradients),
            "metrics": metrics,
        }
        pairs = {name: (one.get(name, 0.0), other.get(name, 0.0)) for name in losses}
        return Measured(plan, pairs, found), after

    def _unclipped(self, probe: Probe, metrics: dict[str, float], plan: StepPlan) -> Arrays:
        """Undoes clipping, through which one wrong gradient would make all others look wrong."""
        gradients = dict(probe.gradients())
        for name in plan.phase.active:
            if clip := plan.knobs[prefixed(name, "clip")]:
                factor = max(1.0, (metrics[prefixed(name, "grad_norm")] + 1e-6) / clip)
                for each in gradients.keys() & self._optimization.updates[name].parameters.keys():
                    gradients[each] = gradients[each] * factor
        return gradients

    def _drift(self, first: Arrays, steps: list[Measured]) -> float:
        self._jax.load(self._optimization, self._stored(first))
        largest = 0.0
        for each in steps:
            own = means(self._jax.step(self._batches[each.plan.step], each.plan)())
            losses = {name: pair[0] for name, pair in each.losses.items()}
            gaps = differences.of_numbers(losses, {name: own.get(name, 0.0) for name in losses})
            largest = max(largest, *gaps.values())
        return largest

    def _unlike_epsilons(self) -> Iterator[Finding]:
        """Compares the layers' epsilons, since outputs may not tell 1e-5 from 1e-6."""
        ours, theirs = self._torch.epsilons(), self._jax.epsilons()
        if names := [name for name, each in ours.items() if theirs.get(name, each) != each]:
            name, more = names[0], f" So do {listing(names[1:], 4)}." if names[1:] else ""
            said = f"Its epsilon is {ours[name]:g} in torch and {theirs[name]:g} in Flax."
            yield Finding(name, f"The first layer whose settings disagree is {name}. {said}{more}")

    def _locate(self, step: Measured, state: Arrays) -> Finding:
        traces, beyond = [], exceeded(step)
        for probe in (self._torch, self._jax):
            probe.load(self._optimization, self._stored(state))
            traces.append(probe.calls(self._batches[step.plan.step], step.plan))
        if not np.isfinite(list(step.losses.values())).all():
            said = f"A loss is not finite. Lightning's and JAX's are: {step.losses}."
            finding = Finding(None, said)
        elif found := divergence.in_forward_pass(*traces):
            finding = found
        elif "loss" in beyond:
            off = [n for n, each in step.differences["metrics"].items() if each > LIMITS["loss"]]
            last = traces[0][-1].layer if traces[0] else None
            finding = Finding(
                None,
                "Every layer agrees, but the loss does not. Look at the code that computes it"
                + (f", after {last}." if last else ".")
                + (f" These metrics differ too: {listing(off)}." if off else ""),
            )
        elif "gradients" in beyond:
            gradients = step.differences["gradients"]
            finding = divergence.in_backward_pass(gradients, LIMITS["gradients"], traces[0])
        else:
            changes = step.differences["weights"]
            name = next(name for name, each in changes.items() if each > LIMITS["weights"])
            said = f"Outputs and gradients agree, but the step changes {name} differently"
            finding = Finding(divergence.layer_of(name), f"{said}, by {changes[name]:.1e}.")
        where = f"At step {step.plan.step + 1}, in {step.plan.phase.name}"
        return replace(finding, explanation=f"{where}: {finding.explanation}")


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


def _failures(steps: list[Measured]) -> Iterator[Measured]:
    """Yields the steps whose differences point to a bug.

    A bug shows all through a phase, but rounding at an argmax or a ReLU shows only now and then.
    """
    for some in by_phase(steps).values():
        kinds = [kind for kind, limit in LIMITS.items() if typical(some, kind) > limit]
        for each in some:
            if each.worst("loss") > _NO_TIE_EXPLAINS or set(kinds) & set(exceeded(each)):
                yield each


def _unlike(torch: ModuleSpec, flax: ModuleSpec) -> Finding | None:
    ours, theirs = (each.shapes for each in (torch, flax))
    # torch's own batch norm counts its batches, and Flax's does not.
    names = [
        n for n in ours | theirs if ours.get(n) != theirs.get(n) and "num_batches_tracked" not in n
    ]
    if not names:
        return None
    lines = [
        f"\n  {n}: {ours.get(n, 'absent')} in torch, {theirs.get(n, 'absent')} in Flax"
        for n in names[:12]
    ]
    layer = divergence.layer_of(names[0])
    said = (
        f"The first layer that disagrees is {layer}. {len(names)} tensors differ in name or shape:"
    )
    return Finding(layer, said + "".join(lines))
