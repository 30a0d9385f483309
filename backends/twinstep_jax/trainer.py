"""Holds the state on the devices, and compiles the steps that act on it."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from twinstep.contracts.backend import TrainerSpec
from twinstep.contracts.data import Batch
from twinstep.contracts.hooks import Hooks
from twinstep.contracts.optimization import OptimizationPlan, Stage
from twinstep.contracts.outputs import Knobs, Totals, reduce
from twinstep.contracts.step import StepPlan
from twinstep.contracts.tensors import Tensors
from twinstep.contracts.trainer import Pending, Saving
from twinstep.errors import UsageError
from twinstep.training.totals import count_flags, pack, unpack
from twinstep_jax import state as states
from twinstep_jax import tuning
from twinstep_jax.gathering import Gathering
from twinstep_jax.layout import Layout
from twinstep_jax.step import State, Step
from twinstep_jax.twin import Arrays, Twin, twin_of
from twinstep_jax.writer import CheckpointWriter


@jax.tree_util.register_pytree_node_class
class Packed:
    """Holds the metrics' sums and counts in one array. Their names are static pytree data."""

    def __init__(self, names: tuple[str, ...], values: jax.Array) -> None:
        self.names, self.values = names, values

    @classmethod
    def of(cls, totals: Totals) -> "Packed":
        return cls(tuple(totals), pack(jnp, totals))

    def tree_flatten(self) -> tuple[list[jax.Array], tuple[str, ...]]:
        return [self.values], self.names

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], leaves: list[jax.Array]) -> "Packed":
        return cls(names, *leaves)

    def __call__(self) -> Totals:
        return unpack(list(self.names), np.asarray(self.values).tolist())


class JaxTrainer:
    hooks: Hooks | None = None

    def __init__(self, spec: TrainerSpec, layout: Layout) -> None:
        self._spec, self._layout = spec, layout
        self._twin = self._make_twin()
        self.module_spec = self._twin.module_spec
        # Gathering traces the twin, and whoever turns jit off wants to see values.
        traced = layout.shards > 1 and spec.backend.compile is not False
        names = [n for n in self.module_spec.parameters if traced and n not in self._twin.stacked]
        self._gathering = Gathering(layout, names, spec.backend)
        self._programs: dict[Any, Callable[..., Any]] = {}
        self._averaged: Arrays = {}
        self._traces = 0
        self._writer = CheckpointWriter()

    def _make_twin(self) -> Twin:
        spec = self._spec
        return twin_of(spec.definition, spec.facts, spec.backend, spec.build_seed, self._layout)

    def load(self, optimization: OptimizationPlan, state: Tensors) -> None:
        self._optimization = optimization
        self._state, self._fixed = states.load(
            self._spec, self._twin, optimization, self._layout, state
        )

    def optimized(self) -> Collection[str] | None:
        return None

    def step(self, batch: Batch, plan: StepPlan) -> Pending:
        stage = self._optimization.stages[plan.phase.name]
        if stage not in self._programs:
            self._programs[stage] = self._compile_step(stage, tuple(plan.knobs))
        placed = self._layout.batch(batch, self._spec.backend.microbatches)
        self._state, packed = self._programs[stage](
            self._state, self._fixed, placed, *self._inputs(plan)
        )
        if not tuning.is_for_cpu():
            packed.values.copy_to_host_async()
        return packed

    def evaluate(self, batch: Batch, plan: StepPlan) -> Pending:
        return self._apply(None, batch, plan)

    def predict(self, method: str, batch: Batch, plan: StepPlan) -> Batch:
        if method not in self.module_spec.methods:
            raise UsageError(f"The model has no method {method}.")
        return {name: np.asarray(a) for name, a in self._apply(method, batch, plan).items()}

    @contextlib.contextmanager
    def using_ema(self) -> Iterator[None]:
        ema = self._state.ema
        self._averaged = jax.device_put(
            ema, {name: self._state.model[name].sharding for name in ema}
        )
        try:
            yield
        finally:
            self._averaged = {}

    def save(self, folder: Path) -> Saving:
        return self._writer.save(folder, *self._present_state())

    def state_bytes(self) -> int:
        return sum(each.addressable_data(0).nbytes for each in self._present_state()[0].values())

    def _present_state(self) -> tuple[Arrays, dict[str, Any]]:
        return states.flatten(self._state, self._twin, self._optimization)

    def compilations(self) -> int:
        return 0 if self._spec.backend.compile is False else self._traces

    def _inputs(self, plan: StepPlan) -> tuple[np.ndarray, np.ndarray]:
        """Returns the knobs, and the seed and step, as arrays.

        They are arguments rather than constants, so that one program runs every step and seed.
        """
        knobs = np.array(list(plan.knobs.values()), np.float32)
        return knobs, np.array([self._spec.seed, plan.step], np.uint32)

    def _compile_step(self, stage: Stage, names: tuple[str, ...]) -> Callable[..., Any]:
        step = Step(self._spec, self._twin, self._optimization, self._gathering)

        def train_step(state: State, fixed: Arrays, batch: Arrays, values: Any, moment: Any) -> Any:
            self._traces += 1
            knobs = Knobs(dict(zip(names, values, strict=True)), stage.active)
            state, totals = step(
                stage, state, fixed, batch, knobs, jax.random.wrap_key_data(moment)
            )
            return state, Packed.of(totals)

        shardings = jax.tree.map(lambda leaf: leaf.sharding, self._state), self._layout.replicated
        options = tuning.compiler_options(self._spec.backend)
        return jax.jit(
            train_step, donate_argnums=0, out_shardings=shardings, compiler_options=options
        )

    def _apply(self, method: str | None, batch: Batch, plan: StepPlan) -> Any:
        """Returns a method's outputs or, with no method, the sums of the model's own metrics."""
        names, active = tuple(plan.knobs), plan.phase.active

        def eval_step(arrays: Arrays, batch: Arrays, values: Any, moment: Any) -> Any:
            knobs, key = (
                Knobs(dict(zip(names, values, strict=True)), active),
                jax.random.wrap_key_data(moment),
            )

            def measure(whole: Arrays) -> Any:
                outputs, _ = self._twin.call(method or "__call__", whole, key, None, batch, knobs)
                if method:
                    return jax.tree.map(_widened, outputs)
                totals, _ = reduce(outputs, batch["weight"], mark_scalars=True)
                return Packed.of(totals | count_flags(batch))

            return self._gathering.call(measure, arrays)

        if (method, active) not in self._programs:
            self._programs[method, active] = jax.jit(
                eval_step, out_shardings=self._layout.replicated
            )
        arrays = self._fixed | self._state.model | self._averaged
        result = self._programs[method, active](
            arrays, self._layout.batch(batch), *self._inputs(plan)
        )
        return jax.block_until_ready(result)


def _widened(array: jax.Array) -> jax.Array:
    return array.astype(jnp.float32) if jnp.issubdtype(array.dtype, jnp.floating) else array
