"""Implements the `Predictor` that a definition's `predict` is given."""

import math
from dataclasses import dataclass

import numpy as np

from twinstep.config.schema import Config
from twinstep.contracts.data import Batch, Facts
from twinstep.contracts.model import Definition
from twinstep.contracts.ranks import World
from twinstep.contracts.step import StepPlan
from twinstep.contracts.trainer import Trainer
from twinstep.data.batches import Share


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

    @property
    def seed(self) -> int:
        return self.config.seed

    @property
    def writes(self) -> bool:
        return self.world.rank == 0

    def call(self, method: str, batch: Batch) -> Batch:
        count, devices = len(next(iter(batch.values()))), self.config.backend.total_devices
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
