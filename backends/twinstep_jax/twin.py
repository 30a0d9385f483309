"""Turns a Flax NNX module into a pure function of arrays that have canonical names."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from twinstep.contracts.backend import bridge_module, is_bridged
from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.data import Facts
from twinstep.contracts.model import Definition
from twinstep.contracts.optimization import ModuleSpec
from twinstep.contracts.seeding import built_with_seed
from twinstep.errors import UsageError, listing
from twinstep_jax import tuning
from twinstep_jax.adapter import Adapter
from twinstep_jax.gathering import gather_when_called, is_stacked
from twinstep_jax.initialising import initialised
from twinstep_jax.layout import Layout
from twinstep_jax.linen import LinenModule
from twinstep_jax.naming import Canonical, canonical, owner

Arrays = dict[str, jax.Array]

_PRODUCTS = (nnx.Linear, nnx.LinearGeneral, nnx.Einsum, nnx.Conv, nnx.ConvTranspose, LinenModule)
_DTYPES = {"bf16": jnp.bfloat16, "fp16": jnp.float16}


class Twin:
    """Holds a module's structure without its values, and rebuilds the module from arrays.

    An array is a parameter, a statistic (any other `nnx.Variable`), generator state, or else a
    constant, which is not stored, since building the module with the same seed gives it again.
    """

    def __init__(
        self,
        build: Callable[[nnx.Rngs], nnx.Module | tuple[nnx.Module, Adapter]],
        settings: BackendConfig,
        seed: int = 0,
        layout: Layout | None = None,
    ) -> None:
        self._builder, self._seed, self._adapter = build, seed, Adapter()
        self._settings, self._layout = settings, layout
        module = nnx.eval_shape(lambda: self._build(_rngs(0)))
        self._graph, state = nnx.split(module)
        leaves, self._tree = jax.tree.flatten(state)
        variables = jax.tree.flatten_with_path(state, lambda node: isinstance(node, nnx.Variable))[
            0
        ]
        self.abstract: dict[str, jax.ShapeDtypeStruct] = {}
        self.canonical: dict[str, Canonical] = {}
        self._kinds: dict[str, type] = {}
        self._paths: dict[str, tuple[Any, ...]] = {}
        for (keys, variable), leaf in zip(variables, leaves, strict=True):
            path = tuple(key.key for key in keys)
            name = (found := canonical(module, path, leaf.ndim)).name
            self.abstract[name], self.canonical[name] = leaf, found
            self._kinds[name], self._paths[name] = type(variable), path
        parameters, generators = self._shapes(nnx.Param), self._shapes(nnx.RngState)
        statistics = {
            name: shape
            for name, shape in self._shapes(nnx.Variable).items()
            if name not in parameters
            and name not in generators
            and not jnp.issubdtype(self.abstract[name].dtype, jax.dtypes.prng_key)
        }
        self.module_spec = ModuleSpec(
            parameters=parameters,
            statistics=statistics,
            optional=frozenset(statistics).difference(self._shapes(nnx.BatchStat)),
            methods=self._adapter.methods(module),
            matrices={n: axes for n in parameters if (axes := self.canonical[n].matrix)},
        )
        stateful = parameters | statistics | generators
        self.constants = [name for name in self._kinds if name not in stateful]
        self.stacked = {name for name in parameters if is_stacked(owner(module, self._paths[name]))}
        """Names the parameters of layers that gather their own weights."""
        if settings.activation_checkpointing and not any(blocks(module)):
            raise UsageError(
                "backend.activation_checkpointing recomputes the members of an nnx.List or "
                "nnx.Sequential, and the model has none. In Linen, use nn.remat."
            )

    def _build(self, rngs: nnx.Rngs) -> nnx.Module:
        built = built_with_seed(self._seed, lambda: self._builder(rngs))
        if isinstance(built, tuple):
            built, self._adapter = built
        return built

    def _shapes(self, kind: type) -> dict[str, tuple[int, ...]]:
        return {
            name: self.canonical[name].shape(self.abstract[name].shape)
            for name, each in self._kinds.items()
            if issubclass(each, kind)
        }

    def own_values(self, shardings: Mapping[str, Any], seed: int) -> Arrays:
        """Runs the module's own initialisers, only for the arrays that `shardings` names."""
        return initialised(lambda each: self._named(self._build(_rngs(each))), seed, shardings)

    def call(
        self,
        method: str,
        arrays: Mapping[str, jax.Array],
        key: jax.Array,
        frozen: Collection[str] | None,
        batch: Arrays,
        knobs: Any,
    ) -> tuple[Any, Arrays]:
        """Calls a method of the module, and returns its result and the updated statistics.

        `frozen` names the tensors that training leaves alone. None selects evaluation mode.
        """
        module = self.module(arrays, key, frozen)
        result = self._adapter.call(module, method, batch, knobs, training=frozen is not None)
        moved = (
            [] if frozen is None else [n for n in self.module_spec.statistics if n not in frozen]
        )
        watched = [] if frozen is None else self.constants
        values = self._named(module) if moved or watched else {}
        if assigned := [name for name in watched if values[name] is not arrays[name]]:
            raise UsageError(
                f"The model assigns to {listing(assigned)}, and the new value would be lost after "
                "each step. Hold it in an nnx.Variable, and a key in nnx.Rngs."
            )
        return result, {name: jnp.asarray(values[name], arrays[name].dtype) for name in moved}

    def module(
        self, arrays: Mapping[str, jax.Array], key: jax.Array, frozen: Collection[str] | None
    ) -> nnx.Module:
        leaves = [
            arrays[name]
            if name in arrays
            else self._generator_state(name, jax.random.fold_in(key, n))
            for n, name in enumerate(self.abstract)
        ]
        module: nnx.Module = nnx.merge(self._graph, jax.tree.unflatten(self._tree, leaves))
        self._set_mode(module, frozen)
        return module

    def _named(self, module: nnx.Module) -> Arrays:
        # A call may have added variables, as `sow` does, so each is found by its path.
        found = dict(nnx.to_flat_state(nnx.state(module)))
        return {name: jax.tree.leaves(found[path])[0] for name, path in self._paths.items()}

    def _generator_state(self, name: str, key: jax.Array) -> jax.Array:
        shape, dtype = self.abstract[name].shape, self.abstract[name].dtype
        if issubclass(self._kinds[name], nnx.RngCount):
            return jnp.zeros(shape, dtype)
        return jax.random.split(key, shape) if shape else key

    def _set_mode(self, module: nnx.Module, frozen: Collection[str] | None) -> None:
        module.eval() if frozen is None else module.train()
        for name in self.module_spec.statistics:
            layer = owner(module, self._paths[name])
            if name in (frozen or ()) and hasattr(layer, "use_running_average"):
                layer.use_running_average = True
        for _, layer in nnx.iter_modules(module):
            # As under torch's autocast, only products run in 16 bits. An explicit dtype opts out.
            if isinstance(layer, _PRODUCTS) and layer.dtype is None:
                layer.dtype = _DTYPES.get(self._settings.precision)
            if self._layout and self._layout.shards > 1 and is_stacked(layer):
                gather_when_called(layer, self._layout.replicated)
        tuning.speed_up(module, training=frozen is not None)
        if self._settings.activation_checkpointing and frozen is not None:
            for block in blocks(module):
                object.__setattr__(block, "__class__", _recomputing(type(block)))


def twin_of(
    definition: Definition,
    facts: Facts,
    settings: BackendConfig,
    seed: int = 0,
    layout: Layout | None = None,
) -> Twin:
    """Returns the definition's Flax twin, or the bridge's stand-in for one, without any weights."""
    if not is_bridged(definition, settings):
        return Twin(functools.partial(definition.flax, facts), settings, seed, layout)
    build = functools.partial(definition.torch, facts)
    bridged: Twin = bridge_module("twin").BridgedTwin(build, settings, seed, empty=True)
    return bridged


class _Stream(nnx.RngStream):
    """Yields the same keys as Flax's stream, whose counter walks the whole trace for each key."""

    def __call__(self) -> jax.Array:
        count = self.count.get_value()
        self.count.set_value(count + 1)
        return jax.random.fold_in(self.key.get_value(), count)


def _rngs(seed: int | jax.Array) -> nnx.Rngs:
    rngs: Any = nnx.Rngs(0)
    rngs.default = _Stream(jax.random.key(seed), tag="default")
    return rngs


def blocks(module: nnx.Module, listed: bool = False) -> Iterator[nnx.Module]:
    """Yields the outermost members of an `nnx.List` or `nnx.Sequential` that have parameters."""
    if listed and callable(module) and not isinstance(module, nnx.Sequential):
        if jax.tree.leaves(nnx.state(module, nnx.Param)):
            yield module
        return
    for _, each in nnx.iter_children(module):
        if isinstance(each, nnx.Module):
            yield from blocks(each, isinstance(module, nnx.List))


@functools.cache
def _recomputing(kind: Any) -> type:
    def call(self: Any, *arguments: Any, **options: Any) -> Any:
        return nnx.remat(lambda block: kind.__call__(block, *arguments, **options))(self)

    return type(kind)(kind.__name__, (kind,), {"__call__": call})
