"""Counts parameters, and the bytes of the state on a device and in a checkpoint."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from twinstep.config.schema import Config, RuleConfig
from twinstep.model.tensors import Shape
from twinstep.planning.sketch import Sketch
from twinstep.training.recipe import Inventory, Recipe
from twinstep.training.verdict import FIRST_SCALER

_KINDS = ("trained", "frozen", "fixed")


def count_parameters(inventory: Inventory, recipe: Recipe) -> dict[str, Any]:
    """`total` leaves out the `fixed` networks, as checkpoints and papers do."""
    trained = {name for update in recipe.updates.values() for name in update.parameters}
    parts: dict[str, dict[str, int]] = defaultdict(lambda: dict.fromkeys(_KINDS, 0))
    for name, shape in inventory.parameters.items():
        kind = "trained" if name in trained else "fixed" if name in recipe.fixed else "frozen"
        parts[name.partition(".")[0]][kind] += math.prod(shape)
    counts = {kind: sum(part[kind] for part in parts.values()) for kind in _KINDS}
    updates = {
        name: sum(math.prod(inventory.parameters[each]) for each in update.parameters)
        for name, update in recipe.updates.items()
    }
    total = counts["trained"] + counts["frozen"]
    return {"total": total, **counts, "updates": updates, "parts": dict(parts)}


def state_sizes(
    config: Config, sketch: Sketch, recipe: Recipe
) -> tuple[Counter[str], Counter[str]]:
    """Bytes of `weights`, `optimizer`, `ema` and `fixed`: on the fullest device, and in all."""
    held: Counter[str] = Counter()
    whole: Counter[str] = Counter()
    for kind, shape, itemsize, sharded in _arrays(config, sketch, recipe):
        held[kind] += itemsize * (sketch.share(shape) if sharded and shape else math.prod(shape))
        whole[kind] += itemsize * math.prod(shape)
    return held, whole


def _arrays(
    config: Config, sketch: Sketch, recipe: Recipe
) -> Iterator[tuple[str, Shape, int, bool]]:
    parameters = sketch.inventory.parameters
    for name, shape in (parameters | sketch.inventory.statistics).items():
        kind = "fixed" if name in recipe.fixed else "weights"
        yield kind, shape, sketch.itemsize(name), name in parameters
        if recipe.ema is not None and name in parameters and kind == "weights":
            yield "ema", shape, sketch.itemsize(name), True
    for update in recipe.updates.values():
        for shape, count in Counter(parameters[name] for name in update.parameters).items():
            for slot, itemsize in _slots(sketch, update.rule, shape):
                yield "optimizer", slot, itemsize * count, True
        if config.backend.precision == "fp16":
            yield "optimizer", (len(FIRST_SCALER),), 4, False


def _slots(sketch: Sketch, rule: RuleConfig, shape: Shape) -> list[tuple[Shape, int]]:
    if rule.backend:
        return sketch.optimizer_state(rule, shape)
    step_count: list[tuple[Shape, int]] = [] if rule.name == "sgd" else [((), 4)]
    return [*((shape, itemsize) for itemsize in rule.slots.values()), *step_count]
