"""Gives both twins the same state and batch, and measures how their results differ."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from twinstep.contracts.backend import backend_module, bridge_module, is_bridged
from twinstep.contracts.data import Batch
from twinstep.contracts.model import Definition
from twinstep.contracts.optimizer_config import prefixed
from twinstep.contracts.probe import Arrays, Call, Probe
from twinstep.contracts.step import StepPlan
from twinstep.contracts.tensors import Lazy, Tensors
from twinstep.experiment.stages import Experiment
from twinstep.parity import differences
from twinstep.parity.readings import Reading
from twinstep.training.totals import means


class _Probed(Experiment):
    """Replaces an experiment's trainer by a probe of one backend's twin."""

    def __init__(self, original: Experiment, backend: str, twin: Definition) -> None:
        settings = replace(original.config.backend, name=backend)  # type: ignore[arg-type]
        super().__init__(replace(original.config, backend=settings))
        self.data, self.model, self._twin = original.data, original.model, twin

    @cached_property
    def trainer(self) -> Probe:
        settings = self.config.backend
        bridged = is_bridged(self._twin, settings)
        kind = (bridge_module("probe") if bridged else backend_module(settings.name, "probe")).Probe
        spec = replace(self.trainer_spec, definition=self._twin.for_data(self.facts))
        probe: Probe = kind(spec, self.backend)
        return probe


class Pair:
    """Holds a probe of each twin. Wherever there are two results, torch's comes first."""

    def __init__(self, experiment: Experiment, twins: Mapping[str, Definition]) -> None:
        self.leading = _Probed(experiment, "lightning", twins["lightning"])
        self.torch, self.jax = (
            self.leading.trainer,
            _Probed(experiment, "jax", twins["jax"]).trainer,
        )
        self._probes = self.torch, self.jax

    @cached_property
    def _fixed(self) -> Tensors:
        return self.leading.fixed_state()

    def first_state(self) -> Arrays:
        """Returns the state at step 0."""
        self.torch.load(self.leading.optimization, self.leading.initial_state() | self._fixed)
        return self.torch.tensors()

    def load(self, state: Arrays) -> None:
        """Gives both twins the state."""
        stored = {name: Lazy.of(array) for name, array in state.items()} | self._fixed
        for probe in self._probes:
            probe.load(self.leading.optimization, stored)

    def train(self, plan: StepPlan, state: Arrays, batch: Batch) -> Reading:
        """Compares a training step, and leaves each twin in the state that follows it."""
        self.load(state)
        one, other = metrics = self._step(plan, batch)
        gradients = self._unclipped(self.torch, one, plan), self._unclipped(self.jax, other, plan)
        after = self.torch.tensors(), self.jax.tensors()
        losses = [prefixed(update, "loss") for update in plan.phase.active]
        numbers = differences.of_numbers(one, other)
        for update in plan.phase.active:
            del numbers[prefixed(update, "grad_norm")]
        reading = Reading(
            losses={name: (one.get(name, 0.0), other.get(name, 0.0)) for name in losses},
            reached=self._reached(),
        )
        reading.add("loss", metrics, {name: numbers.pop(name, 0.0) for name in losses})
        reading.add("metrics", metrics, differences.without_shared_nans(numbers, *metrics))
        strict = differences.of_gradients(*gradients)
        reading.add("gradients", gradients, differences.of_tensors(*gradients), strict)
        reading.differences["weights"] = differences.of_changes(state, *after, gradients)
        names = [n for n in self.jax.module_spec.statistics if f"model/{n}" in state]
        before, ours, theirs = ({n: each[f"model/{n}"] for n in names} for each in (state, *after))
        reading.add("statistics", (ours, theirs), differences.of_statistics(before, ours, theirs))
        return reading

    def evaluate(self, plan: StepPlan, prefix: str, state: Arrays, batch: Batch) -> Reading:
        """Compares the loss and the metrics in evaluation mode, and names them `prefix/NAME`."""
        self.load(state)
        one, other = (
            {f"{prefix}/{n}": value for n, value in means(each.evaluate(batch, plan)()).items()}
            for each in self._probes
        )
        reading, numbers = Reading(), differences.of_numbers(one, other)
        reading.add(
            "evaluation", (one, other), differences.without_shared_nans(numbers, one, other)
        )
        return reading

    def predict(self, plan: StepPlan, method: str, state: Arrays, batch: Batch) -> Reading:
        """Compares what a method returns in evaluation mode, and names it `method()/NAME`."""
        self.load(state)
        one, other = (
            {f"{method}()/{n}": array for n, array in each.predict(method, batch, plan).items()}
            for each in self._probes
        )
        reading = Reading()
        reading.add("evaluation", (one, other), differences.of_each(one, other))
        return reading

    def reaches(self, plan: StepPlan, batch: Batch) -> frozenset[str]:
        """Steps from whatever state each twin has, and names the parameters that get a gradient."""
        self._step(plan, batch)
        return self._reached()

    def calls(
        self, plan: StepPlan, method: str | None, state: Arrays, batch: Batch
    ) -> tuple[list[Call], list[Call]]:
        """Returns the layers' calls in a training step, or in a method in evaluation mode."""
        self.load(state)
        return self.torch.calls(batch, plan, method), self.jax.calls(batch, plan, method)

    def _step(self, plan: StepPlan, batch: Batch) -> tuple[dict[str, float], dict[str, float]]:
        one, other = (means(each.step(dict(batch), plan)()) for each in self._probes)
        return one, other

    def _reached(self) -> frozenset[str]:
        return frozenset(n for each in self._probes for n, a in each.gradients().items() if a.any())

    def _unclipped(self, probe: Probe, metrics: dict[str, float], plan: StepPlan) -> Arrays:
        """Undoes clipping, through which one wrong gradient would make all others look wrong."""
        gradients, updates = dict(probe.gradients()), self.leading.optimization.updates
        for name in plan.phase.active:
            if clip := plan.knobs[prefixed(name, "clip")]:
                factor = max(1.0, (metrics[prefixed(name, "grad_norm")] + 1e-6) / clip)
                for each in gradients.keys() & updates[name].parameters.keys():
                    gradients[each] = gradients[each] * factor
        return gradients
