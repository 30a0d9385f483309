"""Works out which update trains which parameter, how, and in which phase."""

from collections.abc import Mapping

from twinstep.config.optimizer import UpdateConfig
from twinstep.config.schema import Config
from twinstep.contracts.model import Definition
from twinstep.contracts.optimization import (
    ModuleSpec,
    OptimizationPlan,
    ParamOptions,
    Stage,
    Update,
)
from twinstep.contracts.optimizer_config import MAIN, RuleConfig
from twinstep.contracts.step import Phase
from twinstep.errors import UsageError, listing, suggest
from twinstep.model.names import select
from twinstep.schedule.timeline import Timeline


def plan_optimization(
    config: Config, definition: Definition, timeline: Timeline, module_spec: ModuleSpec
) -> OptimizationPlan:
    names = module_spec.shapes
    fixed = select(names, definition.fixed, "The model's `fixed`")
    frozen = {
        name: select(names, phase.freeze, f"schedule.phases.{name}.freeze")
        for name, phase in config.schedule.phases.items()
    }
    always = fixed | module_spec.frozen | select(names, definition.frozen, "The model's `frozen`")
    always |= select(names, config.schedule.freeze, "schedule.freeze")
    stages = {
        phase.name: Stage(frozen.get(phase.name, frozenset()) | always, phase.active)
        for phase in timeline.possible_phases
    }
    never = frozenset.intersection(*(stage.frozen for stage in stages.values()))
    updates = {
        name: _update(name, config.optimizer.rules[name], owned - never, module_spec)
        for name, owned in _owners(config.optimizer.updates, module_spec).items()
    }
    limits = {
        name: limit
        for pattern, limit in definition.limits.items()
        for name in select(module_spec.parameters, [pattern], "The model's `limits`")
    }
    optimization = OptimizationPlan(updates, stages, fixed, limits, config.optimizer.ema)
    for phase in timeline.possible_phases:
        _check_something_trains(optimization, phase)
    return optimization


def _key(update: str) -> str:
    return "optimizer" if update == MAIN else f"optimizer.updates.{update}"


def _owners(
    later: Mapping[str, UpdateConfig], module_spec: ModuleSpec
) -> dict[str, frozenset[str]]:
    owners = {MAIN: frozenset(module_spec.parameters)}
    for name, update in later.items():
        owned = select(module_spec.parameters, update.parameters, f"{_key(name)}.parameters")
        if taken := owned - owners[MAIN]:
            raise UsageError(
                f"{_key(name)}.parameters: an earlier update has {listing(sorted(taken))}."
            )
        owners |= {MAIN: owners[MAIN] - owned, name: owned}
    return owners


def _update(name: str, rule: RuleConfig, owned: frozenset[str], module_spec: ModuleSpec) -> Update:
    shapes, key = module_spec.parameters, _key(name)
    method = rule.method if isinstance(rule, UpdateConfig) else "__call__"
    if method not in module_spec.methods:
        public = sorted(each for each in module_spec.methods if not each.startswith("_"))
        raise UsageError(f"{key}: the model has no method {method}. {suggest(method, public)}")
    spared = select(shapes, rule.no_decay, f"{key}.no_decay")
    rates = {
        each: scale
        for pattern, scale in rule.lr_scales.items()
        for each in select(shapes, [pattern], f"{key}.lr_scales")
    }
    param_options = {
        each: ParamOptions(
            rates.get(each, 1.0), each not in spared and len(shape) >= rule.decay_min_axes
        )
        for each, shape in shapes.items()
        if each in owned
    }
    return Update(name, method, rule, param_options)


def _check_something_trains(optimization: OptimizationPlan, phase: Phase) -> None:
    if not any(
        optimization.trained(update, optimization.stages[phase.name]) for update in phase.active
    ):
        raise UsageError(f"schedule.phases.{phase.name}.freeze leaves nothing to train.")
