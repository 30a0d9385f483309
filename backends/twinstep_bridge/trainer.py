"""Extends the JAX trainer for a torch twin: takes its initial values, and checks its traces."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from twinstep import terminal
from twinstep.contracts.backend import TrainerSpec
from twinstep.contracts.data import Batch
from twinstep.contracts.hooks import HookedModel
from twinstep.contracts.optimization import OptimizationPlan
from twinstep.contracts.step import StepPlan
from twinstep.contracts.tensors import Tensors, with_prefix
from twinstep.contracts.trainer import Pending
from twinstep_bridge.eager_check import MOST_WEIGHT_BYTES, check_against_eager
from twinstep_bridge.twin import BridgedTwin, Mode
from twinstep_jax.layout import Layout
from twinstep_jax.nans import NanFinder
from twinstep_jax.trainer import JaxTrainer


class BridgedTrainer(JaxTrainer):
    _bridged: BridgedTwin

    def __init__(self, spec: TrainerSpec, layout: Layout) -> None:
        super().__init__(spec, layout)
        self._checked: set[Any] = set()

    def _make_twin(self) -> Any:
        spec = self._spec
        build = functools.partial(spec.definition.torch, spec.facts)
        empty = spec.definition.draws_initial_values
        self._bridged = BridgedTwin(build, spec.backend, spec.build_seed, empty)
        return self._bridged

    def load(self, optimization: OptimizationPlan, state: Tensors) -> None:
        super().load(optimization, with_prefix("model", self._bridged.built_values()) | state)
        self._bridged.release_weights()

    def step(self, batch: Batch, plan: StepPlan) -> Pending:
        stage, updates = self._optimization.stages[plan.phase.name], self._optimization.updates
        if stage not in self._checked:
            self._checked.add(stage)
            rows = len(batch["weight"]) // self._spec.backend.microbatches
            methods = (updates[name].method for name in stage.active)
            modes = [self._bridged.mode(each, stage.frozen, stage.active) for each in methods]
            self._check(modes, {name: each[:rows] for name, each in batch.items()}, plan)
        return super().step(batch, plan)

    def _apply(self, method: str | None, batch: Batch, plan: StepPlan) -> Any:
        if (
            mode := self._bridged.mode(method or "__call__", None, plan.phase.active)
        ) not in self._checked:
            self._checked.add(mode)
            self._check([mode], batch, plan)
        return super()._apply(method, batch, plan)

    def _check(self, modes: Iterable[Mode], batch: Batch, plan: StepPlan) -> None:
        if not self._spec.backend.check_bridge:
            return
        arrays = self._fixed | self._state.model
        if (size := sum(each.nbytes for each in arrays.values())) > MOST_WEIGHT_BYTES:
            terminal.warn(
                f"The traced model is not checked against eager torch: it has {size / 2**30:.1f} "
                f"GiB of weights, and the limit is {MOST_WEIGHT_BYTES >> 30}. Try it smaller first."
            )
            return
        whole = (jax.device_put(each, self._layout.replicated) for each in arrays.values())
        weights = dict(zip(arrays, (np.array(e.addressable_data(0)) for e in whole), strict=True))
        for mode in modes if jax.process_index() == 0 else ():
            batch = check_against_eager(self._bridged, mode, weights, batch, plan.knobs)


class _NanFinder(NanFinder, BridgedTrainer):
    pass


def make_trainer(spec: TrainerSpec, layout: Layout) -> JaxTrainer:
    if isinstance(spec.definition, HookedModel):
        # It imports Lightning, which takes seconds.
        from twinstep_bridge.lightning_module.trainer import ModuleTrainer

        return ModuleTrainer(spec, layout)
    return (_NanFinder if spec.finds_nans else BridgedTrainer)(spec, layout)
