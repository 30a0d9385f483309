"""Builds ordinary Flax NNX modules from canonical weights, outside any trainer."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.data import Facts
from twinstep.contracts.model import Definition
from twinstep.contracts.tensors import Shape, Tensors
from twinstep_jax.twin import Twin

__all__ = ["filled", "parameter_shapes"]

Build = Callable[[nnx.Rngs], nnx.Module]
"""Describes a function that builds a module from its random generators."""


def parameter_shapes(build: Build) -> dict[str, Shape]:
    """Returns the canonical name and shape of each parameter of the module that `build` makes.

    `build` takes an `nnx.Rngs`. It is only traced, so nothing is allocated.
    """
    return Twin(build, BackendConfig()).module_spec.parameters


def filled(build: Build, weights: Tensors, spare: bool = False, seed: int = 0) -> nnx.Module:
    """Builds a module, loads `weights` into it, and returns it in evaluation mode.

    `build` takes an `nnx.Rngs`. `weights` maps canonical names to `Lazy` tensors in torch's
    layouts. A missing tensor or a wrong shape raises `UsageError`. So does a tensor that the module
    lacks, unless `spare` is set. `seed` decides the random arrays that are not among the weights.
    """
    twin = Twin(build, BackendConfig(), seed)
    known = {name: each for name, each in weights.items() if name in twin.module_spec.shapes}
    twin.module_spec.check_fit(known if spare else weights, "The weights")
    arrays = {
        name: jnp.asarray(twin.canonical[name].to_native(each).read(), twin.abstract[name].dtype)
        for name, each in known.items()
    }
    own = [*twin.constants, *sorted(twin.module_spec.optional.difference(known))]
    arrays |= twin.own_values(dict.fromkeys(own), seed)
    return twin.module(arrays, jax.random.key(0), None)


def restored(definition: Definition, facts: Facts, weights: Tensors, seed: int) -> nnx.Module:
    """Returns a definition's Flax twin for prediction, with `weights` and its fixed weights."""
    lean = definition.for_prediction()
    build = functools.partial(lean.flax, facts)
    return filled(build, weights | lean.fixed_weights(), lean is not definition, seed)


def unsaved_arrays(definition: Definition, facts: Facts, seed: int) -> dict[str, np.ndarray]:
    """Returns the twin's arrays that no checkpoint holds, as they are built from `seed`."""
    twin = Twin(functools.partial(definition.flax, facts), BackendConfig(), seed)
    names = [n for n in twin.constants if jnp.issubdtype(twin.abstract[n].dtype, jnp.number)]
    values = twin.own_values(dict.fromkeys(names), seed)
    return {name: np.asarray(each) for name, each in values.items()}
