"""Shows `parity` the gradients, the state and the layers' outputs of a traced torch twin."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from twinstep.contracts.data import Batch
from twinstep.contracts.optimization import OptimizationPlan
from twinstep.contracts.outputs import Knobs, reduce
from twinstep.contracts.probe import Call, leaves
from twinstep.contracts.step import StepPlan
from twinstep.contracts.tensors import Tensors, with_prefix
from twinstep_bridge import internals, tracing
from twinstep_bridge.twin import BridgedTwin, Mode, inputs_of
from twinstep_jax.probe import Probe as FlaxProbe
from twinstep_lightning.probe import WithoutDropout, dropout_rates, epsilons


class Probe(FlaxProbe):
    def _make_twin(self) -> Any:
        spec = self._spec
        build = functools.partial(spec.definition.torch, spec.facts)
        self._bridged = _WithoutDropout(build, spec.backend, spec.build_seed, empty=True)
        return self._bridged

    def load(self, optimization: OptimizationPlan, state: Tensors) -> None:
        super().load(optimization, with_prefix("model", self._bridged.built_values()) | state)

    def epsilons(self) -> dict[str, float]:
        return epsilons(self._bridged.torch.model)

    def dropout_rates(self) -> dict[str, float]:
        return dropout_rates(self._bridged.torch.model)

    def calls(self, batch: Batch, plan: StepPlan, method: str | None = None) -> list[Call]:
        stage, twin = self._optimization.stages[plan.phase.name], self._bridged
        methods = [self._optimization.updates[each].method for each in stage.active]
        knobs = Knobs({name: np.float32(each) for name, each in plan.knobs.items()}, stage.active)
        columns, calls = jax.device_put(self._layout.batch(batch)), []
        for each in [method] if method else methods:
            mode = twin.mode(each, None if method else stage.frozen, stage.active)
            inputs = inputs_of(columns, knobs)
            lowered = tracing.trace(twin.with_layers_calls(mode), inputs)
            arrays = self._fixed | self._state.model | inputs
            _, (outputs, noted), _ = lowered(arrays, jax.random.key(0))
            calls += [Call(name, *jax.tree.map(np.array, sides)) for name, *sides in noted]
            columns |= {} if method else reduce(outputs, columns["weight"])[1]
        return calls


class _WithoutDropout(BridgedTwin):
    def _results(self, *arguments: Any) -> tracing.Results:
        with WithoutDropout():
            return super()._results(*arguments)

    def with_layers_calls(self, mode: Mode) -> tracing.Call:
        """Describes a call that also returns each layer's name, inputs and outputs."""
        call = self.torch_call(mode)

        def function(inputs: Mapping[str, Any]) -> tracing.Results:
            noted: list[Any] = []

            def note(name: str, layer: Any, *sides: Any) -> None:
                found = [internals.tensors_in(list(leaves(each))) for each in sides]
                noted.append([name, *internals.map_tensors(lambda t: t.detach().clone(), found)])

            with contextlib.ExitStack() as hooks:
                for name, layer in list(call.module.named_modules())[1:]:
                    hooks.enter_context(layer.register_forward_hook(functools.partial(note, name)))
                return None, (call.function(dict(inputs))[1], noted)

        return tracing.Call(call.module, function, call.differentiated)
