"""Implements the `Predictor` that a definition's `predict` is given."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from twinstep.config.schema import Config
from twinstep.contracts.data import Batch, Facts
from twinstep.contracts.model import Definition
from twinstep.contracts.ranks import World
from twinstep.contracts.step import StepPlan
from twinstep.contracts.trainer import Trainer
from twinstep.data.batches import Share
from twinstep.errors import UsageError


@dataclass(frozen=True)
class LoadedModel:
    """Runs trained weights on the devices, with no optimizer."""

    name: str
    config: Config
    definition: Definition
    facts: Facts
    trainer: Trainer
    plan: StepPlan
    world: World
    accelerator: str = "cpu"

    @property
    def seed(self) -> int:
        return self.config.seed

    @property
    def writes(self) -> bool:
        return self.world.rank == 0

    @property
    def ensemble_size(self) -> int:
        return 1

    @property
    def devices(self) -> int:
        return self.config.backend.total_devices

    @property
    def on_cpu(self) -> bool:
        return self.accelerator == "cpu"

    def call(self, method: str, batch: Batch) -> Batch:
        count, devices = len(next(iter(batch.values()))), self.devices
        # Each size is compiled anew, so a small batch is padded to a power of two per device.
        enough = devices * 2 ** math.ceil(math.log2(math.ceil(count / devices)))
        size = min(enough, self.config.eval.batch_size or enough)
        parts = []
        for first in range(0, count, size):
            rows = first + Share(size, self.world.rank, self.world.size).rows
            part = {name: np.asarray(column)[rows % count] for name, column in batch.items()}
            part["weight"] = (rows < count).astype(np.float32)
            parts.append(self.trainer.predict(method, part, self.plan))
        return {name: np.concatenate([part[name] for part in parts])[:count] for name in parts[0]}


@dataclass(frozen=True)
class Ensemble:
    """Averages the outputs of several sets of weights for one model."""

    members: Sequence[LoadedModel]

    @property
    def facts(self) -> Facts:
        return self.members[0].facts

    @property
    def seed(self) -> int:
        return self.members[0].seed

    @property
    def writes(self) -> bool:
        return self.members[0].writes

    @property
    def ensemble_size(self) -> int:
        return len(self.members)

    @property
    def devices(self) -> int:
        return self.members[0].devices

    @property
    def on_cpu(self) -> bool:
        return self.members[0].on_cpu

    def call(self, method: str, batch: Batch) -> Batch:
        if method not in self.members[0].definition.ensemble_methods:
            raise UsageError(
                f"This output comes from the model's `{method}`, which cannot be averaged over "
                "runs. Name one run."
            )
        outputs = [each.call(method, batch) for each in self.members]
        return {name: np.mean([each[name] for each in outputs], 0) for name in outputs[0]}
