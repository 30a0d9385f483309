"""Trains a Flax NNX or Linen network on a loss, for `model=supervised`."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen, nnx

from twinstep.contracts.data import Batch, Facts
from twinstep.contracts.outputs import Knobs
from twinstep.model.examples import example_batch
from twinstep.model.modes import mode_arguments
from twinstep.supervised.building import build_loss, build_network
from twinstep.supervised.objective import Objective
from twinstep.supervised.settings import Settings
from twinstep_jax.adapter import Adapter
from twinstep_jax.linen import LinenModule

_ELEMENTWISE = {
    "binary_cross_entropy": optax.sigmoid_binary_cross_entropy,
    "mse": optax.squared_error,
    "l1": lambda scores, target: jnp.abs(scores - target),
    "huber": optax.huber_loss,
}


class _Objective(Objective):
    xp = jnp
    channel_axis = -1

    def __init__(self, settings: Settings, facts: Facts) -> None:
        super().__init__(settings, facts)
        if isinstance(loss := settings.loss, str):
            self._loss = _ELEMENTWISE.get(loss, self._cross_entropy)
        else:
            self._loss = build_loss(loss, facts)

    def cast(self, array: Any, to_labels: bool = False) -> Any:
        return array.astype(jnp.int32 if to_labels else jnp.float32)

    def pick(self, scores: Any, labels: Any) -> Any:
        # A label that is out of range gives NaN, where a negative one would count from the end.
        places = jnp.where(labels < 0, scores.shape[-1], labels)[..., None]
        return jnp.take_along_axis(scores, places, -1, mode="fill")[..., 0]

    def loss(self, scores: Any, target: Any) -> Any:
        return self._loss(scores, target)

    def _cross_entropy(self, scores: jax.Array, target: jax.Array) -> Any:
        if target.shape == scores.shape:
            return optax.softmax_cross_entropy(scores, target)
        counted = target != self.ignore_index
        losses = -self.pick(jax.nn.log_softmax(scores), target * counted)
        return self.mean(jnp.where(counted, losses, 0), counted)


class _SupervisedAdapter(Adapter):
    def __init__(self, objective: Objective) -> None:
        self._objective = objective

    def methods(self, module: nnx.Module) -> frozenset[str]:
        return frozenset({"__call__", "predict"})

    def call(self, module: Any, method: str, batch: Batch, knobs: Knobs, training: bool) -> Any:
        args, kwargs, target = self._objective.selection(batch)
        result = module(*args, **mode_arguments(module.__call__, training), **kwargs)
        return self._objective.outputs(method, result, target)


def twin(settings: Settings, facts: Facts, rngs: nnx.Rngs) -> tuple[nnx.Module, Adapter]:
    objective = _Objective(settings, facts)
    network = build_network(settings.network, facts, "jax", rngs=rngs)
    if isinstance(network, linen.Module):
        args, kwargs, _ = objective.selection(jax.tree.map(jnp.asarray, example_batch(facts)))
        network = LinenModule(network, rngs, *args, **kwargs)
    return network, _SupervisedAdapter(objective)
