"""Applies Optax to each parameter or bundle separately, so that step counts are as in torch."""

import functools
import inspect
from typing import Any, NamedTuple

import jax
import optax

from twinstep.contracts.matrices import MatrixAxes
from twinstep.contracts.optimizer_config import ANCHOR, RuleConfig
from twinstep.errors import UsageError, suggest
from twinstep_jax.adam import scale_by_adam
from twinstep_jax.muon import scale_by_muon

_CANONICAL_SLOTS = {
    "mu": "exp_avg",
    "nu": "exp_avg_sq",
    "nu_code": "exp_avg_sq_code",
    "anchor": ANCHOR,
    "count": "step",
    "trace": "momentum_buffer",
}


class Anchored(NamedTuple):
    inner: Any
    anchor: Any


def transformation(
    rule: RuleConfig, lr: Any, weight_decay: Any, matrix: MatrixAxes | None = None
) -> optax.GradientTransformation:
    inner = _towards_zero(rule, lr, weight_decay, matrix)
    if rule.decay_to == "zero":
        return inner

    def update(gradient: Any, state: Any, weight: Any = None) -> Any:
        # Only weight decay reads the weight, so passing the distance decays towards the anchor.
        change, slots = inner.update(gradient, state.inner, weight - state.anchor)
        return change, Anchored(slots, state.anchor)

    return optax.GradientTransformation(lambda weight: Anchored(inner.init(weight), weight), update)


def _towards_zero(
    rule: RuleConfig, lr: Any, weight_decay: Any, matrix: MatrixAxes | None
) -> optax.GradientTransformation:
    if rule.name == "adamw" and rule.bias_correction:
        return optax.adamw(lr, *rule.betas, rule.eps, weight_decay=weight_decay)
    if rule.name in ("adamw", "adam_bf16", "muon"):
        scaled = scale_by_muon(rule.muon, matrix) if rule.name == "muon" else scale_by_adam(rule)
        decayed = optax.add_decayed_weights(weight_decay)
        return optax.chain(scaled, decayed, optax.scale_by_learning_rate(lr))
    if rule.name == "sgd":
        descent = optax.sgd(lr, rule.momentum or None)
        return optax.chain(optax.add_decayed_weights(weight_decay), descent)
    factory = getattr(*_place(rule))
    decay = {"weight_decay": weight_decay} if _takes_decay(factory) else {}
    return factory(learning_rate=lr, **decay, **rule.options)


def check(rule: RuleConfig, key: str) -> None:
    """Raises `UsageError` unless the rule under the config's `key` can be built."""
    if not rule.backend:
        return
    module, name = _place(rule)
    if not inspect.isfunction(getattr(module, name, None)):
        raise UsageError(f"{key}.name={rule.name} does not exist. {suggest(name, dir(module))}")
    if rule.weight_decay and not _takes_decay(getattr(module, name)):
        raise UsageError(f"{rule.name} has no weight decay. Set {key}.weight_decay=0.")
    try:
        transformation(rule, rule.lr, rule.weight_decay)
    except TypeError as error:
        raise UsageError(f"{key}.options do not fit {rule.name}: {error}") from None


def _place(rule: RuleConfig) -> tuple[Any, str]:
    *modules, name = rule.name.split(".")[1:]
    return functools.reduce(getattr, modules, optax), name


def _takes_decay(factory: Any) -> bool:
    return "weight_decay" in inspect.signature(factory).parameters


def slot_names(rule: RuleConfig, state: Any) -> list[str]:
    """Returns a name for each leaf of one parameter's optimizer state."""
    paths = [path for path, _ in jax.tree.leaves_with_path(state)]
    if rule.backend:
        return [jax.tree_util.keystr(path, simple=True, separator=".") for path in paths]
    return [_CANONICAL_SLOTS[path[-1].name] for path in paths]
