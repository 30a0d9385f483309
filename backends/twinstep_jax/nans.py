"""Makes a step that was not finite once more under `debug=nan`, one operation at a time."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from twinstep.contracts.data import Batch
from twinstep.contracts.optimizer_config import prefixed
from twinstep.contracts.outputs import Knobs
from twinstep.contracts.step import StepPlan
from twinstep.contracts.trainer import Pending
from twinstep.training import not_finite
from twinstep_jax.gathering import Gathering
from twinstep_jax.replay import Replay, Value
from twinstep_jax.step import State, Step
from twinstep_jax.trainer import JaxTrainer

_ONLY_COMPILED = (
    "Made one operation at a time, the step is finite, so the compiler's rounding or order of "
    "operations tips it over. A value is probably near its type's limit."
)


class NanFinder(JaxTrainer):
    """Fails the first step whose loss or gradient is not finite. Other steps run compiled."""

    def step(self, batch: Batch, plan: StepPlan) -> Pending:
        before = jax.tree.map(jnp.copy, self._state)  # The step overwrites its state.
        totals = super().step(batch, plan)()
        if not_finite.has_diverged(totals, plan):
            losses = (totals[prefixed(update, "loss")][0] for update in plan.phase.active)
            in_loss = not all(map(math.isfinite, losses))
            story = self._explain("loss" if in_loss else "grad_norm", before, batch, plan)
            raise not_finite.failure(plan, in_loss, story)
        return lambda: totals

    def _explain(self, metric: str, state: State, batch: Batch, plan: StepPlan) -> str:
        placed = self._layout.batch(batch, self._spec.backend.microbatches)
        arguments = state, self._fixed, placed, *self._inputs(plan)
        # Without jit, `jax.numpy`'s functions would fall apart into nameless operations.
        with jax.disable_jit(False):
            traced = jax.make_jaxpr(functools.partial(self._of_each_update, metric, plan))(
                *arguments
            )
            inputs = [
                Value.held(self._holder(path), leaf)
                for path, leaf in jax.tree.leaves_with_path(arguments)
            ]
            results = Replay(__file__, of_gradient=metric != "loss").call(traced, inputs)
        return next((each.cause.story for each in results if each.cause), _ONLY_COMPILED)

    def _of_each_update(self, metric: str, plan: StepPlan, *arguments: Any) -> list[jax.Array]:
        state, fixed, batch, values, moment = arguments
        stage = self._optimization.stages[plan.phase.name]
        as_written = Gathering(self._layout, (), self._spec.backend)
        step = Step(self._spec, self._twin, self._optimization, as_written)
        knobs = Knobs(dict(zip(plan.knobs, values, strict=True)), stage.active)
        _, totals = step(stage, state, fixed, batch, knobs, jax.random.wrap_key_data(moment))
        return [totals[prefixed(update, metric)][0] for update in stage.active]

    def _holder(self, path: tuple[Any, ...]) -> str:
        """Names one of the step's arguments, of which the third is the batch."""
        name = getattr(path[-1], "key", None)
        if path[0].idx == 2:
            return f"The batch's column {name!r}"
        if name in self.module_spec.parameters:
            return f"The parameter {name}"
        return f"The model's {name}" if name else "The optimizer's state or a knob"
