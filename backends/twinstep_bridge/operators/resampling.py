"""Lowers resizing, adaptive averaging and padding, which are linear along each axis in turn.

Each axis has a sparse matrix that is known while tracing. The backward pass applies its transpose,
so both passes gather, and neither scatters.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from twinstep_bridge.operators.pooling import adaptive_windows
from twinstep_bridge.operators.widening import widened
from twinstep_bridge.registry import register

aten = torch.ops.aten


class Taps(NamedTuple):
    """Says which inputs each output sums, and with what weights. Both are (output, tap)."""

    sources: np.ndarray
    weights: np.ndarray

    def transposed(self, size: int) -> "Taps":
        outputs, taps = self.weights.nonzero()
        order = np.argsort(self.sources[outputs, taps], kind="stable")
        outputs, taps = outputs[order], taps[order]
        rows = self.sources[outputs, taps]
        columns = np.arange(len(rows)) - np.searchsorted(rows, rows)
        shape = size, columns.max(initial=0) + 1
        result = Taps(np.zeros(shape, int), np.zeros(shape))
        result.sources[rows, columns] = outputs
        result.weights[rows, columns] = self.weights[outputs, taps]
        return result


def _applied(x: Array, matrices: Sequence[Taps]) -> Array:
    for axis, (sources, weights) in enumerate(matrices, x.ndim - len(matrices)):
        if sources.shape[1] == 1 and (weights == 1).all():
            x = jnp.take(x, sources[:, 0], axis, mode="clip")
            continue
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            raise NotImplementedError(f"interpolating {x.dtype}, which needs .float() first")
        taken = widened(jnp.take(x, sources, axis, mode="clip"))
        shares = weights.astype(np.float32).reshape(weights.shape + (1,) * (x.ndim - axis - 1))
        x = jnp.where(shares != 0, taken * shares, 0).sum(axis + 1)
    return x


def _copies(sources: np.ndarray) -> Taps:
    return Taps(sources.astype(int)[:, None], np.ones((len(sources), 1)))


def _step(size: int, count: int, scale: float | None, corners: bool = False) -> np.float32:
    """Returns the distance between outputs. Coordinates are rounded as torch's are, in float32."""
    if corners:
        return np.float32(size - 1) / np.float32(count - 1) if count > 1 else np.float32(0)
    return np.float32(1 / scale) if scale else np.float32(size) / np.float32(count)


def _centres(size: int, count: int, scale: float | None, corners: bool) -> np.ndarray:
    outputs, step = np.arange(count, dtype=np.float32), _step(size, count, scale, corners)
    return outputs * step if corners else (outputs + 0.5) * step - 0.5


def _nearest(size: int, count: int, scale: float | None, offset: float = 0.0) -> Taps:
    places = (np.arange(count, dtype=np.float32) + offset) * _step(size, count, scale)
    sources = np.floor(places).clip(max=size - 1)
    # Some of torch's kernels take a short cut at these sizes, and others follow the scale.
    has_short_cut = not offset and count in (size, 2 * size)
    if has_short_cut and (sources != np.arange(count) * size // count).any():
        raise NotImplementedError(f"scale_factor={scale}, which is ambiguous here; give size=")
    return _copies(sources)


def triangle(distance: Any) -> Any:
    return (1 - abs(distance)).clip(0)


def cubic(distance: Any, a: float = -0.75) -> Any:
    """Is Keys's kernel, for arrays of NumPy or of JAX."""
    x = abs(distance)
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a
    return near * (x <= 1) + far * ((x > 1) & (x < 2))


def _interpolating(kernel: Any, radius: int, size: int, count: int, *settings: Any) -> Taps:
    if size == count and radius == 1:
        return _copies(np.arange(size))
    centres = _centres(size, count, *settings)[:, None]
    sources = np.floor(centres).astype(int) + np.arange(1 - radius, radius + 1)
    return Taps(sources.clip(0, size - 1), kernel(sources - centres))


def _antialiased(kernel: Any, radius: int, size: int, count: int, *settings: Any) -> Taps:
    if size == count:
        return _copies(np.arange(size))
    step = float(_step(size, count, *settings))
    width, centres = max(step, 1), (np.arange(count)[:, None] + 0.5) * step
    first = np.floor(centres - radius * width + 0.5).astype(int)
    sources = first + np.arange(int(2 * radius * width) + 2)
    weights = kernel((sources + 0.5 - centres) / width) * ((sources >= 0) & (sources < size))
    return Taps(sources.clip(0, size - 1), weights / weights.sum(1, keepdims=True))


def _register_resizing(name: str, taps: Callable[..., Taps], *ranks: int) -> None:
    def matrices(sizes: Any, counts: Any, settings: Any) -> list[Taps]:
        corners, scales = settings[: -len(counts)], settings[-len(counts) :]
        return [taps(*each, *corners) for each in zip(sizes[2:], counts, scales, strict=True)]

    def forward(x: Array, counts: list[int], *settings: Any) -> Array:
        return _applied(x, matrices(x.shape, counts, settings))

    def backward(slope: Array, counts: list[int], shape: list[int], *settings: Any) -> Array:
        return _pulled_back(slope, matrices(shape, counts, settings), shape)

    _register_pair(name, forward, backward, *ranks)


def _pulled_back(slope: Array, matrices: Sequence[Taps], shape: Sequence[int]) -> Array:
    sizes = shape[-len(matrices) :]
    return _applied(slope, [each.transposed(n) for each, n in zip(matrices, sizes, strict=True)])


def _register_pair(name: str, forward: Any, backward: Any, *ranks: int) -> None:
    for each in map(name.format, ranks):
        register(getattr(aten, each).default)(forward)
        register(getattr(aten, f"{each}_backward").default)(backward)


_linear = functools.partial(_interpolating, triangle, 1)
_register_resizing("upsample_nearest{}d", _nearest, 1, 2, 3)
_register_resizing("_upsample_nearest_exact{}d", functools.partial(_nearest, offset=0.5), 1, 2, 3)
_register_resizing("upsample_linear{}d", _linear, 1)
_register_resizing("upsample_bilinear{}d", _linear, 2)
_register_resizing("upsample_trilinear{}d", _linear, 3)
_register_resizing("upsample_bicubic{}d", functools.partial(_interpolating, cubic, 2), 2)
_register_resizing("_upsample_bilinear{}d_aa", functools.partial(_antialiased, triangle, 1), 2)
_register_resizing(
    "_upsample_bicubic{}d_aa", functools.partial(_antialiased, lambda x: cubic(x, -0.5), 2), 2
)
_register_resizing(
    "_upsample_lanczos{}d_aa",
    functools.partial(_antialiased, lambda x: np.sinc(x) * np.sinc(x / 3) * (abs(x) < 3), 3),
    2,
)


def _averaging(x: Array, counts: Sequence[int]) -> list[Taps]:
    matrices = []
    for size, count in zip(x.shape[-len(counts) :], counts, strict=True):
        starts, ends = (each[:, None] for each in adaptive_windows(size, count))
        sources = starts + np.arange((ends - starts).max())
        matrices.append(Taps(sources.clip(max=size - 1), (sources < ends) / (ends - starts)))
    return matrices


def _register_averaging(rank: int) -> None:
    _register_pair(
        "_adaptive_avg_pool{}d",
        lambda x, counts: _applied(x, _averaging(x, counts)),
        lambda slope, x: _pulled_back(slope, _averaging(x, slope.shape[-rank:]), x.shape),
        rank,
    )


_register_averaging(2)
_register_averaging(3)


def _edges(padding: list[int]) -> list[tuple[int, int]]:
    """torch lists the last axis first. A negative amount crops."""
    return list(zip(padding[::2], padding[1::2], strict=True))[::-1]


def _register_padding(name: str, source: Callable[[np.ndarray, int], np.ndarray]) -> None:
    def matrices(x: Array, padding: list[int]) -> list[Taps]:
        axes = zip(x.shape[-len(padding) // 2 :], _edges(padding), strict=True)
        return [_copies(source(np.arange(-low, n + high), n - 1)) for n, (low, high) in axes]

    _register_pair(
        name,
        lambda x, padding: _applied(x, matrices(x, padding)),
        lambda slope, x, padding: _pulled_back(slope, matrices(x, padding), x.shape),
        *(1, 2, 3),
    )


_register_padding("reflection_pad{}d", lambda places, last: last - abs(last - abs(places)))
_register_padding("replication_pad{}d", lambda places, last: places.clip(0, last))


@register(aten.constant_pad_nd.default)
def _constant_pad(x: Array, padding: list[int], value: Any) -> Array:
    edges = [(0, 0)] * (x.ndim - len(padding) // 2) + _edges(padding)
    return lax.pad(x, jnp.asarray(value).astype(x.dtype), [(*each, 0) for each in edges])
