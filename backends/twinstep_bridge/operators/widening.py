"""Helps a lowering to compute 16-bit floats in float32, as torch's kernels do."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array


def widened(x: Any) -> Any:
    is_narrow = isinstance(x, Array) and x.dtype in (jnp.bfloat16, jnp.float16)
    return x.astype(jnp.float32) if is_narrow else x


def in_float32(lowering: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(lowering)
    def wide(*args: Any, **kwargs: Any) -> Any:
        return lowering(*map(widened, args), **kwargs)

    return wide
