"""Sets a twin up on Fabric, and runs steps on it."""

import functools
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.fabric import Fabric

from twinstep.config.schema import Config
from twinstep.data.dataset import Batch, Facts
from twinstep.data.draws import key
from twinstep.errors import UsageError
from twinstep.model.definition import Definition
from twinstep.model.outputs import Totals
from twinstep.model.tensors import Tensors
from twinstep.schedule.timeline import Plan
from twinstep.training.backend import Pending, Saving
from twinstep.training.recipe import Recipe
from twinstep.training.verdict import count_flags, pack, unpack
from twinstep_lightning.collectives import all_gather
from twinstep_lightning.sharding import allocate, local, reshard
from twinstep_lightning.state import State
from twinstep_lightning.step import Step, summed_over_ranks
from twinstep_lightning.tuning import speed_up
from twinstep_lightning.twin import Twin, blocks
from twinstep_lightning.writer import Writer


class LightningTrainer:
    def __init__(
        self, config: Config, definition: Definition, facts: Facts, fabric: Fabric
    ) -> None:
        self._config, self._fabric, self._device = config, fabric, fabric.device
        torch.manual_seed(config.seed)
        build = functools.partial(definition.torch, facts)
        self._twin = Twin(build, config.backend, empty=definition.draws_initial_values)
        speed_up(self._twin, alone=fabric.world_size == 1)
        self.inventory = self._twin.inventory
        self._writer = Writer()
        self._generators = [torch.default_generator]
        self._copies: Any = None
        if self._device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[self._device.index])
            self._copies = torch.cuda.Stream(self._device)

    def load(self, recipe: Recipe, state: Tensors) -> None:
        alone = self._fabric.world_size == 1
        if self._config.backend.compile:
            # In place, which keeps the names. FSDP's hooks must stay outside compiled code.
            for module in [self._twin] if alone else blocks(self._twin):
                module.compile()
        if alone:
            allocate(self._twin, self._device)
        self._fabric.setup_module(self._twin, move_to_device=alone)
        self._recipe = recipe
        self._state = State(self._twin, self._config.backend, recipe, state, self._device)
        self._step = Step(self._config, self._fabric, self._twin, recipe, self._state)

    def step(self, batch: Batch, plan: Plan) -> Pending:
        stage = self._recipe.stages[plan.phase.name]
        self._twin.set_mode(stage.frozen)
        return self._pending(self._step(stage, *self._inputs(batch, plan), plan))

    @torch.no_grad()
    def evaluate(self, batch: Batch, plan: Plan) -> Pending:
        tensors, knobs = self._inputs(batch, plan)
        totals, _ = self._apply("__call__", tensors, knobs, plan.phase.active, True)
        return self._pending(summed_over_ranks(totals | count_flags(tensors)))

    @torch.no_grad()
    def predict(self, method: str, batch: Batch, plan: Plan) -> Batch:
        if method not in self.inventory.methods:
            raise UsageError(f"The model has no method {method}.")
        outputs = self._apply(method, *self._inputs(batch, plan), plan.phase.active, False)
        widened = {n: t.float() if t.is_floating_point() else t for n, t in outputs.items()}
        return {name: all_gather(tensor).cpu().numpy() for name, tensor in widened.items()}

    def using_ema(self) -> AbstractContextManager[None]:
        return self._state.average_swapped_in()

    def save(self, folder: Path) -> Saving:
        return self._writer.save(folder, self._state.named())

    def state_bytes(self) -> int:
        return sum(local(tensor).nbytes for tensor in self._state.named().values())

    def compilations(self) -> int:
        if not self._config.backend.compile:
            return 0
        return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])

    def _apply(self, *arguments: Any) -> Any:
        self._twin.set_mode(None)
        outputs = self._twin(*arguments)
        reshard(self._twin)
        return outputs

    def _inputs(
        self, batch: Batch, plan: Plan
    ) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
        for generator in self._generators:
            generator.manual_seed(key(self._config.seed, plan.step, self._fabric.global_rank))
        knobs = torch.from_numpy(np.fromiter(plan.knobs.values(), np.float32))
        knobs, *columns = self._to_device([knobs, *map(as_tensor, batch.values())])
        tensors = dict(zip(batch, columns, strict=True))
        return tensors, dict(zip(plan.knobs, knobs.unbind(), strict=True))

    def _to_device(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """On a stream of their own, the copies overlap the step that is still running."""
        if not self._copies:
            return tensors
        with torch.cuda.stream(self._copies):
            moved = [each.pin_memory().to(self._device, non_blocking=True) for each in tensors]
        steps = torch.cuda.current_stream()
        steps.wait_stream(self._copies)
        for each in moved:
            each.record_stream(steps)  # or its memory could be handed to the next copy too soon
        return moved

    def _pending(self, totals: Totals) -> Pending:
        names, values = list(totals), pack(torch, totals).to("cpu", non_blocking=True)
        arrived = (
            torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None
        )

        def result() -> Totals:
            if arrived:
                arrived.synchronize()
            return unpack(names, values.tolist())

        return result


def as_tensor(array: Any) -> torch.Tensor:
    tensor = torch.from_numpy(array if array.flags.writeable else array.copy())
    return tensor.long() if tensor.dtype == torch.int32 else tensor  # what torch's losses want
