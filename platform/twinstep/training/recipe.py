"""Which update trains which parameter, how, and in which phase."""

from collections.abc import Mapping
from dataclasses import dataclass

from twinstep.config.schema import MAIN, Config, RuleConfig, UpdateConfig
from twinstep.errors import UsageError, listing, suggest
from twinstep.model.definition import Definition
from twinstep.model.names import select
from twinstep.model.tensors import Shape
from twinstep.schedule.timeline import Phase, Timeline


@dataclass(frozen=True)
class Inventory:
    """What a twin is made of, by canonical name and shape."""

    parameters: dict[str, Shape]
    statistics: dict[str, Shape]
    methods: frozenset[str]
    frozen: frozenset[str] = frozenset()
    """Parameters that the module itself has marked as not to be trained."""


@dataclass(frozen=True)
class Treatment:
    rate: float
    decays: bool


@dataclass(frozen=True)
class Update:
    name: str
    method: str
    rule: RuleConfig
    parameters: dict[str, Treatment]
    """Only those that some phase trains: the others need no optimizer state."""


@dataclass(frozen=True)
class Stage:
    """All that shapes a step's program. Phases with equal stages share one compilation."""

    frozen: frozenset[str]
    active: tuple[str, ...]


@dataclass(frozen=True)
class Recipe:
    updates: dict[str, Update]
    stages: dict[str, Stage]
    fixed: frozenset[str]
    limits: dict[str, tuple[float, float]]
    ema: float | None

    def trained(self, update: str, stage: Stage) -> list[str]:
        return [name for name in self.updates[update].parameters if name not in stage.frozen]


def make_recipe(
    config: Config, definition: Definition, timeline: Timeline, inventory: Inventory
) -> Recipe:
    names = [*inventory.parameters, *inventory.statistics]
    fixed = select(names, definition.fixed, "The model's `fixed`")
    frozen = {
        name: select(names, phase.freeze, f"schedule.phases.{name}.freeze")
        for name, phase in config.schedule.phases.items()
    }
    always = fixed | inventory.frozen | select(names, definition.frozen, "The model's `frozen`")
    stages = {
        phase.name: Stage(frozen.get(phase.name, frozenset()) | always, phase.active)
        for phase in timeline.phases
    }
    never = frozenset.intersection(*(stage.frozen for stage in stages.values()))
    updates = {
        name: _update(name, config.optimizer.rules[name], owned - never, inventory)
        for name, owned in _owners(config.optimizer.updates, inventory).items()
    }
    limits = {
        name: limit
        for pattern, limit in definition.limits.items()
        for name in select(inventory.parameters, [pattern], "The model's `limits`")
    }
    recipe = Recipe(updates, stages, fixed, limits, config.optimizer.ema)
    for phase in timeline.phases:
        _check_something_trains(recipe, phase)
    return recipe


def _key(update: str) -> str:
    return "optimizer" if update == MAIN else f"optimizer.updates.{update}"


def _owners(later: Mapping[str, UpdateConfig], inventory: Inventory) -> dict[str, frozenset[str]]:
    owners = {MAIN: frozenset(inventory.parameters)}
    for name, update in later.items():
        owned = select(inventory.parameters, update.parameters, f"{_key(name)}.parameters")
        if taken := owned - owners[MAIN]:
            raise UsageError(
                f"{_key(name)}.parameters: an earlier update has {listing(sorted(taken))}."
            )
        owners |= {MAIN: owners[MAIN] - owned, name: owned}
    return owners


def _update(name: str, rule: RuleConfig, owned: frozenset[str], inventory: Inventory) -> Update:
    shapes, key = inventory.parameters, _key(name)
    method = rule.method if isinstance(rule, UpdateConfig) else "__call__"
    if method not in inventory.methods:
        public = sorted(each for each in inventory.methods if not each.startswith("_"))
        raise UsageError(f"{key}: the model has no method {method}. {suggest(method, public)}")
    spared = select(shapes, rule.no_decay, f"{key}.no_decay")
    rates = {
        each: scale
        for pattern, scale in rule.lr_scales.items()
        for each in select(shapes, [pattern], f"{key}.lr_scales")
    }
    treatments = {
        each: Treatment(
            rates.get(each, 1.0), each not in spared and len(shape) >= rule.decay_min_axes
        )
        for each, shape in shapes.items()
        if each in owned
    }
    return Update(name, method, rule, treatments)


def _check_something_trains(recipe: Recipe, phase: Phase) -> None:
    if not any(recipe.trained(update, recipe.stages[phase.name]) for update in phase.active):
        raise UsageError(f"schedule.phases.{phase.name}.freeze leaves nothing to train.")
