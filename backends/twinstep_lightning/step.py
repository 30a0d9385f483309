"""Runs a training step. Each update has backward passes, one all-reduce and an optimizer step."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from twinstep.contracts.backend import TrainerSpec
from twinstep.contracts.draws import stable_hash
from twinstep.contracts.optimization import OptimizationPlan, Stage
from twinstep.contracts.optimizer_config import OWN, prefixed
from twinstep.contracts.outputs import Totals
from twinstep.contracts.step import StepPlan
from twinstep.training.grad_scaling import unscale_and_clip
from twinstep.training.totals import (
    BRANCHES_DIFFER,
    NO_GRADIENT,
    STATISTICS_DIFFERED,
    count_flags,
    pack,
    unpack,
)
from twinstep_lightning import internals
from twinstep_lightning.branches import NormOrder
from twinstep_lightning.gathering import RoundedGathering
from twinstep_lightning.internals import local
from twinstep_lightning.placement import Placement
from twinstep_lightning.replicas import GradientAverager, agree_on
from twinstep_lightning.sharding import reshard
from twinstep_lightning.state import State

Tensors = dict[str, torch.Tensor]


def summed_over_ranks(totals: Totals) -> Totals:
    if not dist.is_initialized():
        return totals
    values = pack(torch, totals)
    dist.all_reduce(values)
    return unpack(list(totals), values.unbind())


class Step:
    def __init__(
        self,
        spec: TrainerSpec,
        placement: Placement,
        twin: Any,
        optimization: OptimizationPlan,
        state: State,
    ) -> None:
        self._spec, self._placement, self._twin = spec, placement, twin
        self._optimization, self._state, self._adapter = optimization, state, twin.adapter
        self._skips_idle = any(each.rule.name == OWN for each in optimization.updates.values())
        self._learning: tuple[str, Stage] | None = None
        self._trained: dict[str, torch.nn.Parameter] = {}
        replicas, shards = spec.backend.mesh
        self._sharded = shards > 1
        whole_copies = replicas > 1 and not self._sharded
        self._averager = None
        if whole_copies:
            self._averager = GradientAverager(state.parameters.values(), self._skips_idle)
        self._norms = NormOrder(twin.model) if placement.ranks > 1 else None
        self._gathering = None
        # A compiled pass cannot be watched, which is how the weights to round are found.
        if spec.backend.gathers_in_16_bits and not spec.backend.compile:
            self._gathering = RoundedGathering(twin, twin.autocast_dtype, placement.device)

    def __call__(self, stage: Stage, batch: Tensors, knobs: Tensors, plan: StepPlan) -> Totals:
        parts = self._adapter.microbatches(batch, self._spec.backend.microbatches)
        totals: Totals = {}
        for update in stage.active:
            flags = {} if totals else count_flags(batch)
            totals = _added(totals, self._update(update, stage, parts, knobs, plan, flags))
        if self._optimization.ema is not None:
            self._state.update_average(self._optimization.ema)
        return totals

    def _update(
        self,
        name: str,
        stage: Stage,
        parts: list[Tensors],
        knobs: Tensors,
        plan: StepPlan,
        flags: Totals,
    ) -> Totals:
        state, update = self._state, self._optimization.updates[name]
        scaler = state.scalers.get(name)
        gain = (1.0 if scaler is None else scaler[0]) / self._spec.batch_size
        before = state.copy_statistics()
        totals: Totals = {}
        for part in parts:
            last, gathering = part is parts[-1], self._gathering
            self._adapter.before_forward(part)
            self._twin.hold_frozen_layers()
            trained = self._let_learn(name, stage)
            with gathering.training_pass((name, stage)) if gathering else contextlib.nullcontext():
                measured = self._backward(update.method, part, knobs, stage, gain, last)
            totals = _added(totals, measured)
            if self._averager and last:
                self._averager.finish()
            self._adapter.after_backward(gain, last)
            if not last:
                self._adapter.after_batch()

        checks = self._agree_on_statistics(stage) | (branches := self._branches(trained))
        gradients = _local_gradients(trained, self._skips_idle)
        extras = summed_over_ranks(totals | flags | checks | self._squares(gradients))
        for key, (own, _) in branches.items():
            gap = (extras[key][0] - own * self._placement.ranks).abs()
            extras[key] = gap, gap
        totals = {key: extras.pop(key) for key in totals}
        clip = knobs[prefixed(name, "clip")] if update.rule.clip else None
        scaling = unscale_and_clip(
            torch, name, totals, extras.pop("_squares")[0], gain, clip, scaler
        )
        state.optimizers[name].step(plan.knobs, scaling, gradients)
        for each in self._optimization.limits.keys() & trained.keys():
            local(trained[each]).detach().clamp_(*self._optimization.limits[each])
        if before:
            state.revert_statistics(before, stage.frozen, scaling.finite)
        self._adapter.after_batch()
        for parameter in trained.values():
            parameter.grad = None
        if scaler is not None:
            state.scalers[name] = scaling.scaler
        return scaling.totals | extras

    def _let_learn(self, update: str, stage: Stage) -> dict[str, torch.nn.Parameter]:
        if (own := self._adapter.learning(stage.frozen)) is not None:
            self._trained = own
        elif self._learning != (update, stage):
            self._learning, parameters = (update, stage), self._state.parameters
            self._trained = {
                name: parameters[name] for name in self._optimization.trained(update, stage)
            }
            for name, parameter in parameters.items():
                parameter.requires_grad_(name in self._trained)
        return self._trained

    def _backward(
        self, method: str, part: Tensors, knobs: Tensors, stage: Stage, gain: Any, last: bool
    ) -> Totals:
        settings = self._spec.backend
        if self._sharded:
            # Gradients are reduce-scattered after every micro-batch, or they would pile up
            # unsharded. The all-reduce across replicas can wait for the last one.
            self._twin.set_requires_all_reduce(last)
        totals, carried = self._twin(method, part, knobs, stage.active)
        if self._norms:
            self._norms.end_pass()
        part.update({name: value.detach() for name, value in carried.items()})
        moved = self._state.copy_statistics() if settings.activation_checkpointing else {}
        if self._averager and last:
            self._averager.expect(self._trained.values())
        if totals["loss"][0].requires_grad:
            self._adapter.before_backward()
            # Gradients are averaged over ranks, so multiplying by their number gives the sum.
            (totals["loss"][0] * (gain * self._placement.ranks)).backward()
        elif self._sharded:
            reshard(self._twin)
        if moved:  # Recomputation updated them a second time.
            self._state.revert_statistics(moved, moved)
        return {name: (total.detach(), count.detach()) for name, (total, count) in totals.items()}

    def _agree_on_statistics(self, stage: Stage) -> Totals:
        if self._placement.ranks == 1 or not (own := self._state.local_statistics(stage.frozen)):
            return {}
        return {STATISTICS_DIFFERED: (differed := agree_on(own), differed)}

    def _branches(self, trained: Mapping[str, torch.nn.Parameter]) -> Totals:
        """Returns a number for this rank's batch norms and, under FSDP, its unused parameters."""
        if not self._norms:
            return {}
        unused = [name for name, each in trained.items() if self._sharded and each.grad is None]
        digest = stable_hash(self._norms.digest, *unused) % 1021
        number = torch.full((), float(digest), device=self._placement.device)
        return {BRANCHES_DIFFER: (number, number)}

    def _squares(self, gradients: Tensors) -> Totals:
        """Returns this rank's share of the gradients' squared norm."""
        shards = list(gradients.values()) or [torch.zeros(1, device=self._placement.device)]
        squares = internals.norm_of_each(shards).square_()
        if (replicas := self._spec.backend.mesh[0]) > 1:
            squares /= replicas
        totals = {"_squares": (total := squares.sum(), total)}
        if self._spec.check_gradients:
            totals |= {
                NO_GRADIENT + name: (s, s) for name, s in zip(gradients, squares, strict=False)
            }
        return totals


def _local_gradients(trained: Mapping[str, torch.nn.Parameter], skips_idle: bool) -> Tensors:
    gradients = {}
    for name, parameter in trained.items():
        if (gradient := parameter.grad) is None:
            # Our AdamW needs a zero gradient to keep decaying an idle weight. torch's skips it.
            gradient = torch.zeros_like(parameter)
            parameter.grad = None if skips_idle else gradient
        gradients[name] = local(gradient)
    return gradients


def _added(first: Totals, second: Totals) -> Totals:
    both = first.keys() & second.keys()
    sums = {
        name: (first[name][0] + second[name][0], first[name][1] + second[name][1]) for name in both
    }
    return first | second | sums
