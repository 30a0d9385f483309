"""Extends the trainer to expose its gradients, its state and its layers' outputs to `parity`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

from twinstep.contracts.backend import TrainerSpec
from twinstep.contracts.data import Batch
from twinstep.contracts.optimization import OptimizationPlan, Update
from twinstep.contracts.outputs import Knobs, Totals, reduce
from twinstep.contracts.probe import Arrays, Call, epsilon_of, leaves
from twinstep.contracts.step import StepPlan
from twinstep.contracts.tensors import Lazy, Tensors
from twinstep.contracts.trainer import Pending
from twinstep.training.grad_scaling import GradScaling
from twinstep_jax.backend import JaxBackend
from twinstep_jax.naming import canonical
from twinstep_jax.step import State, Step
from twinstep_jax.trainer import JaxTrainer
from twinstep_jax.twin import Twin


class Probe(JaxTrainer):
    def __init__(self, spec: TrainerSpec, backend: JaxBackend) -> None:
        super().__init__(spec, backend.layout)
        self._constants: Tensors = {}

    def _make_twin(self) -> Twin:
        build = functools.partial(self._spec.definition.flax, self._spec.facts)
        self._watched = _Watched(build, self._spec.backend)
        return self._watched

    def load(self, optimization: OptimizationPlan, state: Tensors) -> None:
        super().load(optimization, state | self._constants)
        # The constants are kept, or each load would compile their initialisers again.
        self._constants = {
            f"model/{n}": Lazy.of(np.array(self._fixed[n])) for n in self._twin.constants
        }

    def step(self, batch: Batch, plan: StepPlan) -> Pending:
        stage = self._optimization.stages[plan.phase.name]
        if stage not in self._programs:
            self._programs[stage] = jax.jit(functools.partial(self._noted_step, plan))
        self._state, totals, self._gradients = self._programs[stage](
            self._state, self._fixed, batch, *self._inputs(plan)
        )
        return lambda: jax.tree.map(float, totals)

    def _noted_step(
        self, plan: StepPlan, state: State, fixed: Any, batch: Any, values: Any, moment: Any
    ) -> tuple[State, Totals, Any]:
        stage = self._optimization.stages[plan.phase.name]
        step = _Noting(self._spec, self._twin, self._optimization, self._gathering)
        knobs = Knobs(dict(zip(plan.knobs, values, strict=True)), stage.active)
        key = jax.random.wrap_key_data(moment)
        return *step(stage, state, fixed, batch, knobs, key), step.gradients

    def gradients(self) -> Arrays:
        axes = {name: self._twin.canonical[name].axes for name in self._gradients}
        return {name: _canonical(each, axes[name]) for name, each in self._gradients.items()}

    def tensors(self) -> Arrays:
        arrays, layout = self._present_state()
        return {name: _canonical(each, layout["axes"].get(name)) for name, each in arrays.items()}

    def epsilons(self) -> dict[str, float]:
        return {n: value for n, layer in self._layers() if (value := epsilon_of(layer)) is not None}

    def dropout_rates(self) -> dict[str, float]:
        return {n: layer.rate for n, layer in self._layers() if isinstance(layer, nnx.Dropout)}

    def _layers(self) -> Iterator[tuple[str, Any]]:
        return _layers(self._twin.module(self._fixed | self._state.model, jax.random.key(0), None))

    def calls(self, batch: Batch, plan: StepPlan, method: str | None = None) -> list[Call]:
        stage, calls = self._optimization.stages[plan.phase.name], []

        def forward(arrays: Any, batch: Any, values: Any) -> None:
            knobs = Knobs(dict(zip(plan.knobs, values, strict=True)), stage.active)
            key = jax.random.key(0)
            if method:
                self._twin.call(method, arrays, key, None, batch, knobs)
                return
            for update in stage.active:
                own = self._optimization.updates[update].method
                outputs, _ = self._twin.call(own, arrays, key, stage.frozen, batch, knobs)
                batch = batch | reduce(outputs, batch["weight"])[1]

        def keep(name: str, *sides: list[jax.Array]) -> None:
            calls.append(Call(name, *([np.array(each) for each in side] for side in sides)))

        def note(name: str, inputs: Any, outputs: Any) -> None:
            # A callback also gets values out of the twin's own scans and gradient transforms.
            sides = ([a for a in leaves(each) if _is_numbers(a)] for each in (inputs, outputs))
            jax.debug.callback(functools.partial(keep, name), *sides, ordered=True)

        self._watched.note = note
        try:
            jax.jit(forward)(self._fixed | self._state.model, batch, self._inputs(plan)[0])
            jax.effects_barrier()
        finally:
            self._watched.note = None
        return calls


class _Noting(Step):
    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.gradients: dict[str, jax.Array] = {}

    def _descend(self, update: Update, gradients: Any, scaling: GradScaling, *rest: Any) -> State:
        self.gradients |= {name: each * scaling.factor for name, each in gradients.items()}
        return super()._descend(update, gradients, scaling, *rest)


class _Watched(Twin):
    note: Callable[[str, Any, Any], None] | None = None

    def module(self, *arguments: Any) -> nnx.Module:
        module = super().module(*arguments)
        for name, layer in list(_layers(module)):
            if isinstance(layer, nnx.Dropout | nnx.MultiHeadAttention):
                layer.deterministic = True
            if self.note and callable(layer):
                object.__setattr__(layer, "__class__", _telling(type(layer), name, self.note))
        return module


def _telling(kind: Any, name: str, note: Callable[[str, Any, Any], None]) -> type:
    def call(self: Any, *arguments: Any, **options: Any) -> Any:
        note(name, arguments, result := kind.__call__(self, *arguments, **options))
        return result

    return type(kind)(kind.__name__, (kind,), {"__call__": call})


def _layers(module: nnx.Module) -> Iterator[tuple[str, Any]]:
    for path, layer in nnx.iter_modules(module):
        if path:
            yield canonical(module, (*path, ""), 0).name.removesuffix("."), layer


def _is_numbers(array: Any) -> bool:
    return isinstance(array, jax.Array | np.ndarray) and not jax.dtypes.issubdtype(
        array.dtype, jax.dtypes.prng_key
    )


def _canonical(array: jax.Array, axes: Any) -> np.ndarray:
    return np.array(array).transpose(axes) if axes else np.array(array)
