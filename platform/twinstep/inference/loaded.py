"""Weights on devices, with no optimizer."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from twinstep import terminal
from twinstep.config.reading import read
from twinstep.config.schema import MAIN, Config
from twinstep.data.batches import Share
from twinstep.data.dataset import Batch, Facts
from twinstep.launch.world import World
from twinstep.model.definition import Definition
from twinstep.model.names import select
from twinstep.model.plain import as_definition
from twinstep.model.tensors import filed, require_fit
from twinstep.runs.weights import open_weights
from twinstep.schedule.timeline import Phase, Plan
from twinstep.training import start
from twinstep.training.backend import Backend, Trainer
from twinstep.training.recipe import Recipe

_ROWS_PER_DEVICE = 32


@dataclass(frozen=True)
class Loaded:
    """Also what a definition's `predict` is given."""

    name: str
    config: Config
    definition: Definition
    facts: Facts
    trainer: Trainer
    plan: Plan
    world: World

    @property
    def writes(self) -> bool:
        return self.world.rank == 0

    def call(self, method: str, batch: Batch) -> Batch:
        count, devices = len(next(iter(batch.values()))), self.config.backend.total_devices
        # Few rows are padded only to a power of two for each device: each size is compiled.
        enough = devices * 2 ** math.ceil(math.log2(math.ceil(count / devices)))
        size = min(enough, self.config.eval.batch_size or enough)
        parts = []
        for first in range(0, count, size):
            rows = first + Share(size, self.world.rank, self.world.size).rows
            part = {name: np.asarray(column)[rows % count] for name, column in batch.items()}
            part["weight"] = (rows < count).astype(np.float32)
            parts.append(self.trainer.predict(method, part, self.plan))
        return {name: np.concatenate([part[name] for part in parts])[:count] for name in parts[0]}


def load(member: dict[str, Any], backend: Backend, world: World, only: str | None = None) -> Loaded:
    """`only` picks `auto`, `raw` or `ema` weights, for prediction. Otherwise both are loaded."""
    config, weights = read(Config, member["config"]), open_weights(member["location"], checked=True)
    raw, ema = weights.raw, weights.ema
    if only:
        (raw, described), ema = weights.choose(only, "--weights"), None
        terminal.say(f"Using {described}")
    size = config.eval.batch_size or _ROWS_PER_DEVICE * config.backend.total_devices
    config = replace(
        config,
        optimizer=replace(config.optimizer, ema=0.0 if ema else None),
        eval=replace(config.eval, batch_size=size),
    )
    definition, card = as_definition(config.model), weights.card
    whole, definition = definition, definition.for_prediction() if only else definition
    trainer = backend.trainer(config, definition, card["facts"])
    inventory = trainer.inventory
    fixed = select([*inventory.parameters, *inventory.statistics], definition.fixed, "fixed")
    recipe = Recipe({}, {}, fixed, {}, config.optimizer.ema)
    shapes = start.stored_shapes(inventory, recipe)
    if definition is not whole:
        raw = {name: each for name, each in raw.items() if name in shapes}
    require_fit(raw, shapes, f"The weights of {member['name']}")
    state = filed("model", raw) | filed("ema", ema or {})
    trainer.load(recipe, state | start.fixed_state(definition, inventory, recipe))
    phase = Phase("inference", 0, 0, (), tuple(card.get("active", [MAIN])))
    plan = Plan(0, phase, {"lr": 0.0, **definition.knobs, **card.get("knobs", {})})
    return Loaded(member["name"], config, definition, card["facts"], trainer, plan, world)
