"""Computes convolutions as sums and products where XLA's CPU kernels are many times slower.

That is the case for depthwise kernels, for 1×1 kernels, and on very small feature maps.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

_SMALL_MAP, _MOST_TAPS = 16, 25


def convolve(
    x: Array, kernel: Array, strides: Sequence[int], padding: Any, **options: Any
) -> Array:
    """Replaces `lax.conv_general_dilated`, as `nnx.Conv` calls it.

    Channels come last, and the kernel has the shape (…, in, out).
    """
    *window, c_in, c_out = kernel.shape
    taps, groups = math.prod(window), options["feature_group_count"]
    dilated = any(each != 1 for each in (*options["lhs_dilation"], *options["rhs_dilation"]))
    depthwise = groups > 1 and c_in == 1 and c_out == groups
    small = math.prod(x.shape[1:-1]) <= _SMALL_MAP * math.prod(strides)
    unusual = dilated or options.get("out_sharding") or options.get("preferred_element_type")
    if unusual or taps > _MOST_TAPS or not (depthwise or (groups == 1 and (taps == 1 or small))):
        return lax.conv_general_dilated(x, kernel, strides, padding, **options)
    if isinstance(padding, str):
        padding = lax.padtype_to_pads(x.shape[1:-1], window, strides, padding)
    views = _views(x, window, strides, padding)
    if depthwise:
        weights = kernel.reshape(taps, c_out).astype(jnp.float32)
        products = [view * weight for view, weight in zip(views, weights, strict=True)]
        return sum(products[1:], products[0]).astype(x.dtype)
    return jnp.dot(
        jnp.concatenate(views, -1), kernel.reshape(-1, c_out), precision=options["precision"]
    )


def _views(x: Array, window: Sequence[int], strides: Sequence[int], padding: Any) -> list[Array]:
    """Returns, for each position in the kernel, the slice of the input that it multiplies."""
    edges = [(0, 0, 0), *((low, high, 0) for low, high in padding), (0, 0, 0)]
    x = lax.pad(x, jnp.zeros((), x.dtype), edges)
    reach = [n - k + 1 for n, k in zip(x.shape[1:-1], window, strict=True)]
    return [
        lax.slice(
            x,
            (0, *offset, 0),
            (len(x), *(start + n for start, n in zip(offset, reach, strict=True)), x.shape[-1]),
            (1, *strides, 1),
        )
        for offset in itertools.product(*map(range, window))
    ]


def speed_up(layer: Any) -> None:
    """Makes an `nnx.Conv` use `convolve` on a CPU, unless it has a convolution of its own."""
    if jax.default_backend() == "cpu" and layer.conv_general_dilated is lax.conv_general_dilated:
        layer.conv_general_dilated = convolve
