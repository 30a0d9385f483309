"""Ordinary Flax NNX modules with canonical weights, outside any trainer."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.data import Facts
from twinstep.contracts.model import Definition
from twinstep.contracts.tensors import Shape, Tensors, require_fit
from twinstep_jax.twin import Twin

Build = Callable[[nnx.Rngs], nnx.Module]


def parameter_shapes(build: Build) -> dict[str, Shape]:
    """Allocates nothing."""
    return Twin(build, BackendConfig()).module_spec.parameters


def filled(build: Build, weights: Tensors, spare: bool = False) -> nnx.Module:
    """The module in evaluation mode. With `spare`, tensors that it lacks are passed over."""
    twin = Twin(build, BackendConfig())
    shapes = twin.module_spec.shapes
    weights = {name: each for name, each in weights.items() if name in shapes or not spare}
    require_fit(weights, shapes, "The weights")
    arrays = {
        name: jnp.asarray(twin.canonical[name].to_native(each).read(), twin.abstract[name].dtype)
        for name, each in weights.items()
    }
    if twin.constants:
        arrays |= jax.jit(functools.partial(twin.own_values, twin.constants))(np.uint32(0))
    return twin.module(arrays, jax.random.key(0), None)


def restored(definition: Definition, facts: Facts, weights: Tensors) -> nnx.Module:
    lean = definition.for_prediction()
    build = functools.partial(lean.flax, facts)
    return filled(build, weights | lean.fixed_weights(), spare=lean is not definition)
