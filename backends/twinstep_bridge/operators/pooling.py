"""Lowers pooling. torch itself treats one dimension as two."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from twinstep_bridge.operators.widening import in_float32
from twinstep_bridge.registry import register

aten = torch.ops.aten
Candidates = tuple[Array, Array]
"""Holds values and their positions in the flattened map."""


class _Axis(NamedTuple):
    size: int = 1
    outputs: int = 1
    window: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def edges(self) -> tuple[int, int]:
        """Returns the padding that gives `outputs` windows, whichever way torch has rounded."""
        reach = (self.outputs - 1) * self.stride + (self.window - 1) * self.dilation + 1
        return self.padding, max(0, reach - self.size - self.padding)


def _axes(rank: int, x: Any, y: Any, window: Any, stride: Any, *rest: Any) -> list[_Axis]:
    settings = (np.broadcast_to(e, rank).tolist() for e in (window, stride or window, *rest))
    return [_Axis(*each) for each in zip(x.shape[-rank:], y.shape[-rank:], *settings, strict=True)]


def _reduced(operands: Any, start: Any, combine: Any, axes: list[_Axis]) -> Any:
    every = [_Axis()] * (jax.tree.leaves(operands)[0].ndim - len(axes)) + axes
    _, _, window, stride, _, dilation = zip(*every, strict=True)
    edges = [each.edges for each in every]
    return lax.reduce_window(operands, start, combine, window, stride, edges, None, dilation)


@in_float32
def _average(rank: int, x: Array, *settings: Any, out: Any) -> Array:
    window, stride, padding, _, counts_padding, divisor = settings
    axes, counts = _axes(rank, x, out, window, stride, padding), []
    for axis in axes:
        starts = np.arange(axis.outputs) * axis.stride - axis.padding
        margin = axis.padding * counts_padding
        counts.append((starts + axis.window).clip(max=axis.size + margin) - starts.clip(-margin))
    sums = _reduced(x, np.zeros((), x.dtype), lax.add, axes)
    return sums / (divisor or functools.reduce(np.multiply.outer, counts).astype(np.float32))


@in_float32
def _average_backward(rank: int, slope: Array, x: Array, *settings: Any) -> Array:
    return jax.vjp(lambda x: _average(rank, x, *settings, out=slope), x)[1](slope)[0]


def _greater(first: Candidates, second: Candidates) -> Candidates:
    """Chooses as torch does, in any order: the last NaN, or else the first of the greatest."""
    (x, i), (y, j) = first, second
    wins = jnp.where(jnp.isnan(x), ~jnp.isnan(y) | (i > j), (x > y) | ((x == y) & (i < j)))
    return jnp.where(wins, x, y), jnp.where(wins, i, j)


def _candidates(rank: int, x: Array) -> tuple[Candidates, Any]:
    """Returns a map's candidates, and one that loses to them all."""
    positions = jnp.arange(math.prod(x.shape[-rank:])).reshape(x.shape[-rank:])
    lowest = -np.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min
    loser = np.array(lowest, x.dtype), np.int32(positions.size)
    return (x, jnp.broadcast_to(positions, x.shape)), loser


def _maximum(rank: int, x: Array, *settings: Any, out: Any) -> Candidates:
    return _reduced(*_candidates(rank, x), _greater, _axes(rank, x, out[0], *settings[:4]))


def _adaptive_maximum(x: Array, counts: list[int]) -> Candidates:
    found, loser = _candidates(len(counts), x)
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        starts, ends = adaptive_windows(x.shape[axis], count)
        # A window that is shorter than the others repeats its last element.
        taps = np.minimum(starts[:, None] + np.arange(max(ends - starts)), ends[:, None] - 1)
        windows = tuple(jnp.take(each, taps, axis) for each in found)
        found = lax.reduce(windows, loser, _greater, [axis + 1])
    return found


def adaptive_windows(size: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns where each of `count` windows starts and ends."""
    bounds = np.arange(count + 1) * size
    return bounds[:-1] // count, -(-bounds[1:] // count)


@in_float32
def _maximum_backward(rank: int, slope: Array, x: Array, *settings: Any) -> Array:
    def of_map(slopes: Array, positions: Array) -> Array:
        flat = jnp.zeros(math.prod(x.shape[-rank:]), slope.dtype).at[positions].add(slopes)
        return flat.reshape(x.shape[-rank:])

    return jnp.vectorize(of_map, signature=_PER_MAP[rank])(slope, settings[-1])


_PER_MAP = {2: "(i,j),(i,j)->(h,w)", 3: "(i,j,k),(i,j,k)->(d,h,w)"}


def _register(rank: int) -> None:
    def named(*patterns: str) -> Any:
        return register(*(getattr(aten, each.format(rank)).default for each in patterns))

    named("avg_pool{}d")(lambda *args, out: _average(rank, *args, out=out))
    named("avg_pool{}d_backward")(lambda *args: _average_backward(rank, *args))
    named("max_pool{}d_with_indices")(lambda *args, out: _maximum(rank, *args, out=out))
    named("adaptive_max_pool{}d")(_adaptive_maximum)
    named("max_pool{}d_with_indices_backward", "adaptive_max_pool{}d_backward")(
        lambda *args: _maximum_backward(rank, *args)
    )


_register(2)
_register(3)
