"""Applies Optax to each parameter separately, so that each has its own step count as in torch."""

import functools
import inspect
from typing import Any, NamedTuple

import jax
import optax

from twinstep.contracts.optimizer_config import ANCHOR, RuleConfig
from twinstep.errors import UsageError, suggest
from twinstep_jax.adam import scale_by_adam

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


def transformation(rule: RuleConfig, lr: Any, weight_decay: Any) -> optax.GradientTransformation:
    inner = _towards_zero(rule, lr, weight_decay)
    if rule.decay_to == "zero":
        return inner

    def update(gradient: Any, state: Any, weight: Any = None) -> Any:
        # Only weight decay reads the weight, so passing the distance decays towards the anchor.
        change, slots = inner.update(gradient, state.inner, weight - state.anchor)
        return change, Anchored(slots, state.anchor)

    return optax.GradientTransformation(lambda weight: Anchored(inner.init(weight), weight), update)


def _towards_zero(rule: RuleConfig, lr: Any, weight_decay: Any) -> optax.GradientTransformation:
    if rule.name == "adamw" and rule.bias_correction:
        return optax.adamw(lr, *rule.betas, rule.eps, weight_decay=weight_decay)
    if rule.name in ("adamw", "adam_bf16"):
        decayed = optax.add_decayed_weights(weight_decay)
        return optax.chain(scale_by_adam(rule), decayed, optax.scale_by_learning_rate(lr))
    if rule.name == "sgd":
        descent = optax.sgd(lr, rule.momentum or None)
        return optax.chain(optax.add_decayed_weights(weight_decay), descent)
    factory = _factory(rule)
    decay = {"weight_decay": weight_decay} if _takes_decay(factory) else {}
    return factory(learning_rate=lr, **decay, **rule.options)


def check(rule: RuleConfig) -> None:
    if not rule.backend:
        return
    if rule.weight_decay and not _takes_decay(_factory(rule)):
        raise UsageError(f"{rule.name} has no weight decay. Set optimizer.weight_decay=0.")
    try:
        transformation(rule, rule.lr, rule.weight_decay)
    except TypeError as error:
        raise UsageError(f"optimizer.options do not fit {rule.name}: {error}") from None


def _factory(rule: RuleConfig) -> Any:
    *modules, name = rule.name.split(".")[1:]
    module = functools.reduce(getattr, modules, optax)
    if not inspect.isfunction(getattr(module, name, None)):
        raise UsageError(f"optimizer.name={rule.name} does not exist. {suggest(name, dir(module))}")
    return getattr(module, name)


def _takes_decay(factory: Any) -> bool:
    return "weight_decay" in inspect.signature(factory).parameters


def slot_names(rule: RuleConfig, state: Any) -> list[str]:
    """Returns a name for each leaf of one parameter's optimizer state."""
    paths = [path for path, _ in jax.tree.leaves_with_path(state)]
    if rule.backend:
        return [jax.tree_util.keystr(path, simple=True, separator=".") for path in paths]
    return [_CANONICAL_SLOTS[path[-1].name] for path in paths]
