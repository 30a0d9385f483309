"""Draws initial values on the host, tensor by tensor, so that both backends start equal."""

import functools
import math
from collections.abc import Mapping

import numpy as np

from twinstep.contracts.draws import stable_hash
from twinstep.contracts.model import Definition
from twinstep.contracts.tensors import Lazy, Shape, Slices, Tensors

_DEVIATION_WHEN_CUT_AT_TWO = 0.87962566


def initial_values(definition: Definition, shapes: Mapping[str, Shape], seed: int) -> Tensors:
    def draw(name: str, index: Slices) -> np.ndarray:
        rng = np.random.default_rng(stable_hash(seed, "initial", name))
        return np.asarray(definition.initial(name, shapes[name], rng), np.float32)[index]

    if not definition.draws_initial_values:
        return {}
    return {name: Lazy(shape, functools.partial(draw, name)) for name, shape in shapes.items()}


def truncated_normal(rng: np.random.Generator, shape: Shape, limit: float = 2.0) -> np.ndarray:
    """Draws float32 standard normal values, and redraws those beyond ±`limit`.

    The result is not rescaled, so its standard deviation is below 1.
    """
    values = rng.standard_normal(math.prod(shape), np.float32)
    outside = np.flatnonzero(np.abs(values) > limit)
    while outside.size:
        values[outside] = rng.standard_normal(outside.size, np.float32)
        outside = outside[np.abs(values[outside]) > limit]
    return values.reshape(shape)


def lecun_normal(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """Draws a weight of shape (out, in, …) from a truncated normal with variance 1 / fan-in."""
    fan_in = math.prod(shape[1:])
    return truncated_normal(rng, shape) / (_DEVIATION_WHEN_CUT_AT_TWO * math.sqrt(fan_in))
