"""Builds the sharded state from canonical tensors, and names it again for a checkpoint."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from twinstep.contracts.backend import TrainerSpec
from twinstep.contracts.optimization import OptimizationPlan
from twinstep.contracts.optimizer_config import ANCHOR, RuleConfig
from twinstep.contracts.tensors import Lazy, Tensors
from twinstep.training.grad_scaling import FIRST_SCALER
from twinstep_jax import optimizers
from twinstep_jax.bundles import Bundle, bundles_of, joined, split
from twinstep_jax.layout import Layout, place
from twinstep_jax.step import State
from twinstep_jax.twin import Arrays, Twin


def load(
    spec: TrainerSpec, twin: Twin, optimization: OptimizationPlan, layout: Layout, stored: Tensors
) -> tuple[State, Arrays]:
    """Returns the state that steps change, and the arrays that they only read."""
    return _assembled(spec, twin, optimization, _Loader(twin, layout, stored))


def abstract(
    spec: TrainerSpec, twin: Twin, optimization: OptimizationPlan, layout: Layout
) -> tuple[State, Arrays]:
    """Returns the shapes, types and shardings of what `load` returns."""
    return _assembled(spec, twin, optimization, _Shapes(twin, layout))


def _assembled(
    spec: TrainerSpec, twin: Twin, optimization: OptimizationPlan, loader: "_Loader | _Shapes"
) -> tuple[State, Arrays]:
    arrays = loader.model(spec.build_seed)
    fixed = {name: arrays.pop(name) for name in (*sorted(optimization.fixed), *twin.constants)}
    optimizer: dict[Bundle, Any] = {}
    for group in optimization.groups:
        optimizers.check(group.rule, group.key)
        for bundle in bundles_of(group, optimization, arrays, loader.count):
            optimizer[bundle] = loader.optimizer(group.rule, {n: arrays[n] for n in bundle})
    averaged = [
        n for n in twin.module_spec.parameters if optimization.ema is not None and n not in fixed
    ]
    ema = {name: loader.average(name, arrays[name], spec.backend.ema_on_cpu) for name in averaged}
    scaled = optimization.updates if spec.backend.precision == "fp16" else ()
    scaler = {name: loader.scaler(name) for name in scaled}
    return State(arrays, optimizer, ema, scaler), fixed


class _Loader:
    def __init__(self, twin: Twin, layout: Layout, stored: Tensors) -> None:
        self._twin, self._layout, self._stored = twin, layout, stored

    def model(self, seed: int) -> Arrays:
        twin, shardings = self._twin, _shardings(self._twin, self._layout)
        own = {
            name: each for name, each in shardings.items() if f"model/{name}" not in self._stored
        }
        arrays = twin.own_values(own, seed) if own else {}
        return arrays | {
            name: self._place("model", name, sharding, twin.abstract[name].dtype)
            for name, sharding in shardings.items()
            if name not in own
        }

    def count(self, name: str) -> int:
        stored = self._stored.get(f"optimizer/step/{name}")
        return int(stored.read()) if stored else 0

    def optimizer(self, rule: RuleConfig, weights: Arrays) -> Any:
        """Returns the state of one bundle."""
        name, weight = next(iter(weights.items()))
        abstract = _abstract_slots(rule, weights, self._layout)
        slots = [f"optimizer/{slot}" for slot in optimizers.slot_names(rule, abstract)]
        if rule.backend and not all(f"{slot}/{name}" in self._stored for slot in slots):
            init = optimizers.transformation(rule, 0.0, 0.0).init
            return jax.jit(init, out_shardings=jax.tree.map(lambda a: a.sharding, abstract))(weight)
        leaves, tree = jax.tree.flatten(abstract)
        return jax.tree.unflatten(tree, map(functools.partial(self._slot, weights), slots, leaves))

    def _slot(self, weights: Arrays, slot: str, like: Any) -> jax.Array:
        if len(weights) > 1 and like.ndim:
            values = joined(np, [self._on_host(slot, *each) for each in weights.items()])
            return place(Lazy.of(values), like.sharding, like.dtype)
        name, weight = next(iter(weights.items()))  # A bundle's members have the same count.
        if f"{slot}/{name}" in self._stored:
            return self._place(slot, name, like.sharding, like.dtype)
        if slot == f"optimizer/{ANCHOR}":
            return jax.device_put(weight, like.sharding, may_alias=False)
        return _zeros(like)  # `jnp.zeros` would compile a program for every shape.

    def _on_host(self, slot: str, name: str, weight: jax.Array) -> np.ndarray:
        if stored := self._stored.get(f"{slot}/{name}"):
            return self._twin.canonical[name].to_native(stored).read()
        is_anchor = slot == f"optimizer/{ANCHOR}"
        return np.array(weight) if is_anchor else np.zeros(weight.shape, weight.dtype)

    def average(self, name: str, weight: jax.Array, on_cpu: bool) -> jax.Array:
        sharding = weight.sharding.with_memory_kind("pinned_host") if on_cpu else weight.sharding
        if f"ema/{name}" in self._stored:
            weight = self._place("ema", name, weight.sharding, weight.dtype)
        return jax.device_put(weight, sharding, may_alias=False)

    def scaler(self, update: str) -> jax.Array:
        stored = self._stored.get(f"scaler/{update}", Lazy.of(np.array(FIRST_SCALER)))
        return place(stored, self._layout.replicated, np.dtype(np.float32))

    def _place(self, kind: str, name: str, sharding: Any, dtype: Any) -> jax.Array:
        tensor = self._twin.canonical[name].to_native(self._stored[f"{kind}/{name}"])
        return place(tensor, sharding, dtype)


class _Shapes:
    """Stands in for a `_Loader`, and allocates nothing."""

    def __init__(self, twin: Twin, layout: Layout) -> None:
        self._twin, self._layout = twin, layout

    def model(self, seed: int) -> dict[str, Any]:
        shardings = _shardings(self._twin, self._layout)
        return {n: self._twin.abstract[n].update(sharding=each) for n, each in shardings.items()}

    def count(self, name: str) -> int:
        return 0

    def optimizer(self, rule: RuleConfig, weights: dict[str, Any]) -> Any:
        return _abstract_slots(rule, weights, self._layout)

    def average(self, name: str, weight: Any, on_cpu: bool) -> Any:
        on_host = weight.update(sharding=weight.sharding.with_memory_kind("pinned_host"))
        return on_host if on_cpu else weight

    def scaler(self, update: str) -> Any:
        shape = (len(FIRST_SCALER),)
        return jax.ShapeDtypeStruct(shape, np.float32, sharding=self._layout.replicated)


def _abstract_slots(rule: RuleConfig, weights: dict[str, Any], layout: Layout) -> Any:
    init = optimizers.transformation(rule, 0.0, 0.0).init
    abstract = jax.eval_shape(lambda each: init(joined(jnp, each)), list(weights.values()))
    if len(weights) > 1:
        return jax.tree.map(lambda a: a.update(sharding=layout.replicated), abstract)
    return jax.tree.map(lambda a: a.update(sharding=layout.of_parameter(a.shape)), abstract)


def _shardings(twin: Twin, layout: Layout) -> dict[str, Any]:
    whole = dict.fromkeys([*twin.module_spec.statistics, *twin.constants], layout.replicated)
    parameters = twin.module_spec.parameters
    return {name: layout.of_parameter(twin.abstract[name].shape) for name in parameters} | whole


def _zeros(like: Any) -> jax.Array:
    shape = (sharding := like.sharding).shard_shape(like.shape)
    return jax.make_array_from_callback(like.shape, sharding, lambda _: np.zeros(shape, like.dtype))


def _apart(leaf: Any, weights: list[jax.Array]) -> list[jax.Array]:
    """Returns each parameter's part of a bundle's slot. Going by the host compiles nothing."""
    if len(weights) == 1 or not leaf.ndim:
        return split(leaf, weights)
    parts = split(np.array(leaf), weights)
    return [place(Lazy.of(each), leaf.sharding, leaf.dtype) for each in parts]


def flatten(
    state: State, twin: Twin, optimization: OptimizationPlan
) -> tuple[Arrays, dict[str, Any]]:
    """Returns the arrays by canonical name, and how to read them in torch's layouts and types."""
    named = [("model", *item) for item in state.model.items()]
    named += [("ema", *item) for item in state.ema.items()]
    rules = {name: group.rule for group in optimization.groups for name in group.parameters}
    for bundle, slots in state.optimizer.items():
        weights = [state.model[name] for name in bundle]
        names = optimizers.slot_names(rules[bundle[0]], slots)
        for slot, leaf in zip(names, jax.tree.leaves(slots), strict=True):
            parts = zip(bundle, _apart(leaf, weights), strict=True)
            named += [(f"optimizer/{slot}", *each) for each in parts]
    arrays = {f"{kind}/{name}": array for kind, name, array in named}
    axes = {
        f"{kind}/{name}": order
        for kind, name, array in named
        if (order := twin.canonical[name].axes) and len(order) == jnp.ndim(array)
    }
    dtypes = {f"model/{name}": wide for name in state.model if (wide := twin.canonical[name].wide)}
    scalers = {f"scaler/{name}": each for name, each in state.scaler.items()}
    return arrays | scalers, {"axes": axes, "dtypes": dtypes}
