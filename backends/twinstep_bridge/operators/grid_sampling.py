"""Lowers `grid_sample`, in two and three dimensions."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array

from twinstep_bridge.operators.resampling import cubic
from twinstep_bridge.operators.widening import in_float32
from twinstep_bridge.registry import register

aten = torch.ops.aten
_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


@register(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
@in_float32
def _sample(x: Array, grid: Array, mode: int, padding: int, corners: bool) -> Array:
    def of_example(x: Array, grid: Array) -> Array:
        # The grid lists the last axis first.
        axes = zip(jnp.unstack(grid, axis=-1)[::-1], x.shape[1:], strict=True)
        result: Any = 0
        for taps in itertools.product(*(_taps(*each, mode, padding, corners) for each in axes)):
            places, weights = zip(*taps, strict=True)
            values = x.at[:, *places].get(mode="fill", fill_value=0, wrap_negative_indices=False)
            result += values * math.prod(weights)
        return result

    return jax.vmap(of_example)(x, grid)


@register(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default)
@in_float32
def _sample_backward(slope: Array, x: Array, grid: Array, *settings: Any) -> list[Any]:
    *settings, (wants_x, _) = settings  # type: ignore[assignment]
    of_x, of_grid = jax.vjp(lambda x, grid: _sample(x, grid, *settings), x, grid)[1](slope)
    return [of_x if wants_x else None, of_grid]


def _taps(place: Array, size: int, mode: int, padding: int, corners: bool) -> list[Any]:
    """Returns the indices that are read along one axis, each with its weight."""
    place = (place + 1) / 2 * (size - 1) if corners else ((place + 1) * size - 1) / 2
    if mode == _CUBIC:
        near = [jnp.floor(place) + offset for offset in range(-1, 3)]
        return [(_inside(e, size, padding, corners).astype(int), cubic(place - e)) for e in near]
    place = _inside(place, size, padding, corners)
    if mode == _NEAREST:
        return [(jnp.rint(place).astype(int), 1)]
    low = jnp.floor(place)
    return [(low.astype(int), low + 1 - place), ((low + 1).astype(int), place - low)]


def _inside(place: Array, size: int, padding: int, corners: bool) -> Array:
    if padding == _ZEROS:
        return place
    start, span = (0, size - 1) if corners else (-0.5, size)
    if padding == _REFLECTION and span:
        folded = jnp.abs(place - start) % (2 * span)
        place = start + jnp.where(folded < span, folded, 2 * span - folded)
    # Unlike `clip`, this has no gradient on the border itself, as in torch.
    return jnp.where(place <= 0, 0, jnp.where(place >= size - 1, size - 1, place))
