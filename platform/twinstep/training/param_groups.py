"""Works out which update trains which parameter, how, and in which phase."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from twinstep.config.optimizer import UpdateConfig
from twinstep.config.schema import Config
from twinstep.contracts.matrices import MatrixAxes
from twinstep.contracts.model import Definition
from twinstep.contracts.optimization import (
    Group,
    ModuleSpec,
    OptimizationPlan,
    ParamOptions,
    Stage,
    Update,
    optimizer_key,
)
from twinstep.contracts.optimizer_config import MAIN, RuleConfig
from twinstep.errors import UsageError, listing, suggest
from twinstep.model.names import select
from twinstep.schedule.timeline import Timeline
from twinstep.training.muon_parameters import muon_matrices


def plan_optimization(
    config: Config, definition: Definition, timeline: Timeline, module_spec: ModuleSpec
) -> OptimizationPlan:
    names = module_spec.shapes
    fixed = select(names, definition.fixed, "The model's `fixed`")
    frozen = {
        name: select(names, phase.freeze, f"schedule.phases.{name}.freeze")
        for name, phase in config.schedule.phases.items()
    }
    always = fixed | select(names, definition.frozen, "The model's `frozen`")
    always |= select(names, config.schedule.freeze, "schedule.freeze")
    stages = {
        phase.name: Stage(frozen.get(phase.name, frozenset()) | always, phase.active)
        for phase in timeline.possible_phases
    }
    never = module_spec.frozen | frozenset.intersection(
        *(stage.frozen for stage in stages.values())
    )
    updates = {
        name: _update(name, config.optimizer.rules[name], owned, never, fixed, module_spec)
        for name, owned in _owners(config.optimizer.updates, module_spec).items()
    }
    limits = {
        name: limit
        for pattern, limit in definition.limits.items()
        for name in select(module_spec.parameters, [pattern], "The model's `limits`")
    }
    optimization = OptimizationPlan(updates, stages, fixed, limits, config.optimizer.ema)
    _check_something_trains(config, optimization)
    return optimization


def with_own_optimizer(
    config: Config, optimization: OptimizationPlan, optimized: Collection[str] | None
) -> OptimizationPlan:
    """Narrows a plan to the parameters that the model's own optimizer trains, if it has one."""
    if optimized is None:
        return optimization
    never = frozenset.intersection(*(stage.frozen for stage in optimization.stages.values()))
    options = {name: ParamOptions(1.0, True) for name in optimized if name not in never}
    update = replace(optimization.updates[MAIN], groups=(Group(config.optimizer, options),))
    narrowed = replace(optimization, updates={MAIN: update})
    if optimized and not options:  # One phase may have nothing until a hook unfreezes more.
        _check_something_trains(config, narrowed)
    return narrowed


def _owners(
    later: Mapping[str, UpdateConfig], module_spec: ModuleSpec
) -> dict[str, frozenset[str]]:
    owners = {MAIN: frozenset(module_spec.parameters)}
    for name, update in later.items():
        key = f"{optimizer_key(name)}.parameters"
        owned = select(module_spec.parameters, update.parameters, key)
        if taken := owned - owners[MAIN]:
            raise UsageError(f"{key}: an earlier update has {listing(sorted(taken))}.")
        owners |= {MAIN: owners[MAIN] - owned, name: owned}
    return owners


def _update(
    name: str,
    rule: RuleConfig,
    owned: frozenset[str],
    never: frozenset[str],
    fixed: frozenset[str],
    module_spec: ModuleSpec,
) -> Update:
    key = optimizer_key(name)
    method = rule.method if isinstance(rule, UpdateConfig) else "__call__"
    if method not in module_spec.methods:
        public = sorted(each for each in module_spec.methods if not each.startswith("_"))
        raise UsageError(f"{key}: the model has no method {method}. {suggest(method, public)}")
    options, groups = _param_options(rule, module_spec, key), []
    for group, members in _members(name, rule, owned, never, module_spec).items():
        own = {n: each for n, each in options.items() if n in members}
        groups.append(Group(rule.of_group(group) if group else rule, own, name, group))
    if any(each.rule.name == "muon" for each in groups):
        others = (each.parameters for each in groups if each.rule.name != "muon")
        matrices = muon_matrices(rule.muon, module_spec, owned.difference(*others), fixed, key)
        groups = [part for group in groups for part in _with_adamw(rule, group, matrices)]
        if owned - never and not any(each.rule.name == "muon" for each in groups):
            raise _no_matrices(key, key)
    return Update(name, method, rule, tuple(each for each in groups if each.parameters))


def _param_options(rule: RuleConfig, module_spec: ModuleSpec, key: str) -> dict[str, ParamOptions]:
    shapes = module_spec.parameters
    spared = select(shapes, rule.no_decay, f"{key}.no_decay")
    rates = {
        each: scale
        for pattern, scale in rule.lr_scales.items()
        for each in select(shapes, [pattern], f"{key}.lr_scales")
    }
    return {
        each: ParamOptions(
            rates.get(each, 1.0), each not in spared and len(shape) >= rule.decay_min_axes
        )
        for each, shape in shapes.items()
    }


def _members(
    update: str,
    rule: RuleConfig,
    owned: frozenset[str],
    never: frozenset[str],
    module_spec: ModuleSpec,
) -> dict[str | None, frozenset[str]]:
    """Divides what an update trains among its groups. The rest is under None."""
    named: dict[str | None, frozenset[str]] = {}
    for name, group in rule.groups.items():
        key, members = f"{optimizer_key(update, name)}.parameters", frozenset[str]()
        for pattern in group.parameters:
            if not (found := select(module_spec.parameters, [pattern], key) & owned):
                raise UsageError(f"{key}: {pattern!r} matches only parameters of another update.")
            members |= found - never
        if not members:
            raise UsageError(
                f"{key}: all are frozen for the whole run. Unfreeze some, or remove the group "
                f"with '~{optimizer_key(update, name)}'."
            )
        for other, taken in named.items():
            if shared := sorted(members & taken):
                raise UsageError(
                    f"{key}: the group {other} also has {listing(shared)}. Narrow the patterns, "
                    "so that each parameter is in one group."
                )
        named[name] = members
    return {None: owned.difference(never, *named.values()), **named}


def _with_adamw(
    shared: RuleConfig, group: Group, matrices: Mapping[str, MatrixAxes]
) -> list[Group]:
    """Splits a group of Muon's into its matrices, and the rest for AdamW."""
    if (rule := group.rule).name != "muon":
        return [group]
    options = group.parameters.items()
    own = {n: replace(each, matrix=matrices[n]) for n, each in options if n in matrices}
    ratio = 1.0 if rule.muon.adamw_lr is None else rule.muon.adamw_lr / rule.lr
    if group.name and not own:
        if (written := shared.groups[group.name]).name:
            raise _no_matrices(group.key, optimizer_key(group.update))
        if written.lr is not None:  # It can only be meant for AdamW.
            ratio = 1.0
    rest = {n: replace(each, rate=each.rate * ratio) for n, each in options if n not in own}
    parts = replace(group, parameters=own), replace(group, rule=rule.adamw, parameters=rest)
    return [each for each in parts if each.parameters]


def _no_matrices(key: str, update_key: str) -> UsageError:
    return UsageError(
        f"{key}: muon has no hidden linear or convolution layer to train. Name its matrices in "
        f"{update_key}.muon.include=[…], or use adamw."
    )


def _check_something_trains(config: Config, optimization: OptimizationPlan) -> None:
    for name, stage in optimization.stages.items():
        if not optimization.trained_in(stage):
            phase = config.schedule.phases.get(name)
            keys = ["schedule.freeze"] * bool(config.schedule.freeze)
            keys += [f"schedule.phases.{name}.freeze"] * bool(phase and phase.freeze)
            raise UsageError(f"{' with '.join(keys) or 'The model'} leaves nothing to train.")
