"""Sets a twin up on its devices, and runs steps on it."""

import functools
from collections.abc import Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from twinstep.contracts.backend import TrainerSpec
from twinstep.contracts.data import Batch
from twinstep.contracts.draws import stable_hash
from twinstep.contracts.optimization import OptimizationPlan
from twinstep.contracts.outputs import Totals
from twinstep.contracts.seeding import seed_host_generators
from twinstep.contracts.step import StepPlan
from twinstep.contracts.tensors import Tensors
from twinstep.contracts.trainer import Pending, Saving
from twinstep.errors import UsageError
from twinstep.training.totals import count_flags, pack, unpack
from twinstep_lightning import internals
from twinstep_lightning.collectives import all_gather
from twinstep_lightning.internals import local
from twinstep_lightning.placement import Placement
from twinstep_lightning.sharding import reshard
from twinstep_lightning.state import State
from twinstep_lightning.step import Step, summed_over_ranks
from twinstep_lightning.tuning import speed_up
from twinstep_lightning.twin import Twin, blocks
from twinstep_lightning.writer import CheckpointWriter


class LightningTrainer:
    def __init__(self, spec: TrainerSpec, placement: Placement) -> None:
        self._spec, self._placement, self._device = spec, placement, placement.device
        torch.manual_seed(spec.build_seed)
        seed_host_generators(spec.build_seed)
        build = functools.partial(spec.definition.torch, spec.facts)
        empty, sharded = spec.definition.draws_initial_values, spec.backend.mesh[1] > 1
        self._twin = Twin(build, spec.backend, empty, in_pieces=sharded)
        speed_up(self._twin, alone=placement.ranks == 1)
        self.module_spec, self._adapter = self._twin.module_spec, self._twin.adapter
        self.hooks = self._adapter.hooks
        self._writer = CheckpointWriter()
        self._generators = [torch.default_generator]
        self._copies: Any = None
        if self._device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[self._device.index])
            self._copies = torch.cuda.Stream(self._device)

    def load(self, optimization: OptimizationPlan, state: Tensors) -> None:
        alone = self._placement.ranks == 1
        if self._spec.backend.compile:
            # Compiling in place keeps the names. FSDP's hooks must stay outside compiled code.
            for module in [self._twin] if alone else blocks(self._twin):
                module.compile()
        self._placement.set_up(self._twin)
        self._optimization = optimization
        self._state = State(self._twin, self._spec.backend, optimization, state, self._device)
        self._step = Step(self._spec, self._placement, self._twin, optimization, self._state)
        self._adapter.start(self._twin, self._device, state, trains=bool(optimization.updates))

    def optimized(self) -> Collection[str] | None:
        return self._adapter.learning(())

    def step(self, batch: Batch, plan: StepPlan) -> Pending:
        stage = self._optimization.stages[plan.phase.name]
        self._twin.set_mode(stage.frozen)
        return self._pending(self._step(stage, *self._inputs(batch, plan), plan))

    @torch.no_grad()
    def evaluate(self, batch: Batch, plan: StepPlan) -> Pending:
        tensors, knobs = self._inputs(batch, plan)
        self._adapter.before_forward(tensors)
        totals, _ = self._apply("__call__", tensors, knobs, plan.phase.active, True)
        self._adapter.after_batch()
        return self._pending(summed_over_ranks(totals | count_flags(tensors)))

    @torch.no_grad()
    def predict(self, method: str, batch: Batch, plan: StepPlan) -> Batch:
        if method not in self.module_spec.methods:
            raise UsageError(f"The model has no method {method}.")
        outputs = self._apply(method, *self._inputs(batch, plan), plan.phase.active, False)
        widened = {n: t.float() if t.is_floating_point() else t for n, t in outputs.items()}
        return {name: all_gather(tensor).cpu().numpy() for name, tensor in widened.items()}

    def using_ema(self) -> AbstractContextManager[None]:
        return self._state.average_swapped_in()

    def save(self, folder: Path) -> Saving:
        return self._writer.save(folder, self._state.named() | self._adapter.host_state())

    def state_bytes(self) -> int:
        return sum(local(tensor).nbytes for tensor in self._state.named().values())

    def compilations(self) -> int:
        return internals.compiled_graphs() if self._spec.backend.compile else 0

    def _apply(self, *arguments: Any) -> Any:
        self._twin.set_mode(None)
        outputs = self._twin(*arguments)
        reshard(self._twin)
        return outputs

    def _inputs(
        self, batch: Batch, plan: StepPlan
    ) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
        seed_host_generators(seed := stable_hash(self._spec.seed, plan.step, self._placement.rank))
        for generator in self._generators:
            generator.manual_seed(seed)
        knobs = torch.from_numpy(np.fromiter(plan.knobs.values(), np.float32))
        arrays = {n: a for n, a in batch.items() if isinstance(a, np.ndarray)}
        numbers = {name: as_tensor(a) for name, a in arrays.items() if a.dtype.kind != "U"}
        knobs, *columns = self._to_device([knobs, *numbers.values()])
        texts = {name: a.tolist() for name, a in arrays.items() if name not in numbers}
        tensors = batch | texts | dict(zip(numbers, columns, strict=True))
        return tensors, dict(zip(plan.knobs, knobs.unbind(), strict=True))

    def _to_device(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Copies tensors to the GPU on a separate stream, to overlap the step that still runs."""
        if not self._copies:
            return tensors
        with torch.cuda.stream(self._copies):
            moved = [each.pin_memory().to(self._device, non_blocking=True) for each in tensors]
        steps = torch.cuda.current_stream()
        steps.wait_stream(self._copies)
        for each in moved:
            each.record_stream(steps)  # Otherwise the next copy could reuse its memory too soon.
        return moved

    def _pending(self, totals: Totals) -> Pending:
        if self._device.type == "cpu":
            found = {
                n: (float(total), float(count)) for n, (total, count) in sorted(totals.items())
            }
            return lambda: found
        names, values = list(totals), pack(torch, totals).to("cpu", non_blocking=True)
        arrived = torch.cuda.current_stream().record_event()

        def result() -> Totals:
            arrived.synchronize()
            return unpack(names, values.tolist())

        return result


def as_tensor(array: Any) -> torch.Tensor:
    tensor = torch.from_numpy(array if array.flags.writeable else array.copy())
    return tensor.long() if tensor.dtype == torch.int32 else tensor  # torch's losses need int64.
