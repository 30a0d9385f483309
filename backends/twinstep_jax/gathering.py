"""Makes a sharded step gather its weights, and not the activations that meet them.

Left to itself, XLA often keeps a weight in shards and moves the batch to it, so that communication
grows with the batch. Here a twin is traced with whole weights, and is then given each one through
an all-gather of its own, which XLA schedules next to its use. Since this works on the traced
program, it does not matter how a model is written.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.lax import with_sharding_constraint
from jax.sharding import NamedSharding

from twinstep.contracts.backend_config import BackendConfig
from twinstep_jax.layout import Layout
from twinstep_jax.programs import Program, narrowest_dtypes
from twinstep_jax.transposes import with_transposes_folded

Arrays = dict[str, jax.Array]


class Gathering:
    def __init__(self, layout: Layout, names: Collection[str], settings: BackendConfig) -> None:
        """Takes the names of the arrays to gather. With none, functions are called as they are."""
        self._layout, self._names, self._settings = layout, names, settings

    def call(self, function: Callable[[Arrays], Any], arrays: Arrays) -> Any:
        """Returns `function(arrays)`."""
        if not (shards := {name: arrays[name] for name in self._names}):
            return function(arrays)
        program = Program(lambda whole: (function(arrays | whole), None), shards)
        return program(self._gathered(shards, self._dtypes(program, shards)))[0]

    def grad(
        self,
        objective: Callable[[Arrays], tuple[jax.Array, Any]],
        arrays: Arrays,
        trained: Collection[str],
    ) -> tuple[Arrays, Any]:
        """Returns the sharded gradients of an objective's loss, and the rest of its result."""

        def forward(whole: Arrays) -> Any:
            given = arrays | whole
            loss, backward, rest = jax.vjp(
                lambda own: objective(given | own), {n: given[n] for n in trained}, has_aux=True
            )
            return (loss, rest), backward

        def both_passes(whole: Arrays) -> Any:
            (loss, rest), backward = program(whole)
            return loss, rest, backward(jnp.ones_like(loss))

        if shards := {name: arrays[name] for name in self._names}:
            program = Program(forward, shards)
            dtypes = self._dtypes(both_passes, shards)
            (loss, rest), backward = program(self._gathered(shards, dtypes))
            if self._settings.reshard:
                # Without the barrier, XLA would take both gathers for one, and keep its result.
                shards, loss = jax.lax.optimization_barrier((shards, loss))
                backward = program.recomputed(backward, self._gathered(shards, dtypes))
            (gradients,) = with_transposes_folded(lambda: backward(jnp.ones_like(loss)))
        else:
            (loss, rest), backward = forward({})
            (gradients,) = backward(jnp.ones_like(loss))
        return {name: self._scattered(name, each) for name, each in gradients.items()}, rest

    def _dtypes(self, function: Callable[[Arrays], Any], shards: Arrays) -> dict[str, Any]:
        """Returns the types to send in. A weight that the function only rounds is sent rounded."""
        return narrowest_dtypes(function, shards) if self._settings.gathers_in_16_bits else {}

    def _gathered(self, shards: Arrays, dtypes: dict[str, Any]) -> Arrays:
        whole = {}
        for name, shard in shards.items():
            sent = shard.astype(dtypes.get(name, shard.dtype))
            sent = with_sharding_constraint(sent, self._layout.of_parameter(shard.shape))
            received = with_sharding_constraint(sent, self._layout.replicated)
            whole[name] = received.astype(shard.dtype)
        return whole

    def _scattered(self, name: str, gradient: jax.Array) -> jax.Array:
        if name in self._names:
            # The shards' layout would otherwise spread to the activations that the gradient is of.
            gradient = with_sharding_constraint(gradient, self._layout.replicated)
        return with_sharding_constraint(gradient, self._layout.of_parameter(gradient.shape))


def is_stacked(layer: Any) -> bool:
    """Says whether a linear layer holds many layers' weights, as for `nnx.scan` or `nnx.vmap`."""
    if isinstance(layer, nnx.LinearGeneral):
        axes = len(layer.batch_axis) + len(layer.in_features) + len(layer.out_features)
        return bool(layer.kernel.ndim > axes)
    return isinstance(layer, nnx.Linear) and layer.kernel.ndim > 2


def gather_when_called(layer: Any, replicated: NamedSharding) -> None:
    """Makes a stacked layer gather one layer's weights at a time, once they are rounded."""
    layer.promote_dtype = _gathering(layer.promote_dtype, replicated)


@functools.cache
def _gathering(promote: Callable[..., Any], replicated: NamedSharding) -> Callable[..., Any]:
    def promote_and_gather(arrays: tuple[Any, ...], **options: Any) -> tuple[Any, ...]:
        inputs, *weights = promote(arrays, **options)
        return inputs, *with_sharding_constraint(weights, replicated)

    return promote_and_gather
