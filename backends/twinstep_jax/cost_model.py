"""Estimates the cost of a twin by tracing its passes, without compiling or running them."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp

from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.cost_model import Columns, Cost, DeviceShare
from twinstep.contracts.data import Facts
from twinstep.contracts.model import Definition
from twinstep.contracts.optimization import Group, OptimizationPlan, Stage
from twinstep.contracts.optimizer_config import OWN
from twinstep.contracts.outputs import Knobs, reduce
from twinstep.contracts.tensors import Shape
from twinstep_jax import optimizers, tuning
from twinstep_jax.costs import cost_of
from twinstep_jax.internals import devices_are_chosen
from twinstep_jax.twin import Arrays, twin_of


class CostModel:
    def __init__(self, settings: BackendConfig, definition: Definition, facts: Facts) -> None:
        if not devices_are_chosen():
            jax.config.update("jax_platforms", "cpu")  # JAX would take most of a GPU's memory.
        self._settings, self._shards = settings, settings.mesh[1]
        self._twin = twin_of(definition, facts, settings)
        self.module_spec = self._twin.module_spec

    def itemsize(self, name: str) -> int:
        return int(self._twin.abstract[name].dtype.itemsize)

    def share(self, shape: Shape) -> int:
        divides = any(size % self._shards == 0 for size in shape)
        return math.prod(shape) // (self._shards if divides else 1)

    def optimized(self) -> Collection[str]:
        return list(self._torch_adapter.optimized())

    @property
    def _torch_adapter(self) -> Any:
        """Returns the adapter of a bridged model. No other kind has an optimizer of its own."""
        return cast(Any, self._twin).torch.adapter

    def optimizer_state(self, group: Group, shape: Shape) -> list[tuple[Shape, int]]:
        if group.rule.name == OWN:
            return list(self._torch_adapter.optimizer_state(shape))
        optimizers.check(group.rule, group.key)
        init = optimizers.transformation(group.rule, 0.0, 0.0).init
        state = jax.eval_shape(init, jax.ShapeDtypeStruct(shape, jnp.float32))
        return [(leaf.shape, leaf.dtype.itemsize) for leaf in jax.tree.leaves(state)]

    def gathered_bytes(self) -> int:
        """Returns the bytes of unsharded weights and gradients that a device holds at once.

        These are the largest layer, the next layer that is being fetched, and a gradient that is
        yet to be reduced. Without resharding, all weights are kept too, in the products' precision.
        """
        layers: Counter[str] = Counter()
        for name, shape in self.module_spec.parameters.items():
            layers[name.rpartition(".")[0]] += math.prod(shape) * self.itemsize(name)
        in_16_bits = self._settings.precision in ("bf16", "fp16")
        kept = 0 if self._settings.reshard else layers.total() // (2 if in_16_bits else 1)
        return 3 * max(layers.values()) + kept if self._shards > 1 else 0

    def trace_cost(
        self,
        optimization: OptimizationPlan,
        stage: Stage,
        columns: Columns,
        knobs: Mapping[str, float],
    ) -> Cost:
        twin, module_spec = self._twin, self.module_spec
        names = [*module_spec.parameters, *module_spec.statistics, *twin.constants]
        arrays = {
            name: _abstract(twin.abstract[name].shape, twin.abstract[name].dtype) for name in names
        }
        batch = {name: _abstract(*each) for name, each in columns.items()}
        values = {name: _abstract((), jnp.float32) for name in knobs}
        scale, costs = DeviceShare(self._settings, module_spec), []
        for update in (optimization.updates[name] for name in stage.active):

            def objective(trained: Arrays, rest: Arrays, batch: Arrays, values: Arrays) -> Any:
                given = batch, Knobs(values, stage.active)
                method, key = update.method, jax.random.key(0)  # noqa: B023
                outputs, _ = twin.call(method, rest | trained, key, stage.frozen, *given)
                totals, carried = reduce(outputs, batch["weight"])
                return totals["loss"][0], (totals, carried)

            trained = {name: arrays[name] for name in optimization.trained(update.name, stage)}
            trace = jax.make_jaxpr(jax.grad(objective, has_aux=True), return_shape=True)
            with tuning.for_cpu(self._settings.accelerator == "cpu"):
                program, (_, (_, carried)) = trace(trained, arrays, batch, values)
            flops, peak = cost_of(program.jaxpr, scale)
            # The batch and the accumulated gradients of earlier micro-batches take memory too.
            beside = [
                *batch.values(),
                *(trained.values() if self._settings.microbatches > 1 else ()),
            ]
            costs.append(Cost(flops, peak + sum(scale(a.shape, a.dtype.itemsize) for a in beside)))
            batch |= carried
        return Cost(sum(each.flops for each in costs), max(each.working_bytes for each in costs))


def _abstract(shape: Shape, dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))
