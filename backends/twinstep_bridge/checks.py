"""Carries the conditions for which torch would raise, such as an index being in range.

A compiled step cannot raise. Where a condition fails, its results become NaN, so that the step is
reported as not finite.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp

_CONDITIONS: ContextVar[list[jax.Array]] = ContextVar("conditions")


def require(condition: Any) -> None:
    """Notes, from within a lowering, that all of an array must be true."""
    _CONDITIONS.get([]).append(jnp.all(condition))


@contextlib.contextmanager
def collecting() -> Iterator[list[jax.Array]]:
    conditions: list[jax.Array] = []
    token = _CONDITIONS.set(conditions)
    try:
        yield conditions
    finally:
        _CONDITIONS.reset(token)


def spoilt_unless(conditions: list[jax.Array], arrays: Any) -> Any:
    """Returns a tree of arrays. If a condition fails, floats are NaN and integers their lowest."""
    if not conditions:
        return arrays
    holds = jnp.stack(conditions).all()

    def spoilt(x: jax.Array) -> jax.Array:
        if jnp.issubdtype(x.dtype, jnp.inexact):
            return jnp.where(holds, x, jnp.nan)
        return jnp.where(holds, x, jnp.iinfo(x.dtype).min) if x.dtype.kind == "i" else x

    return jax.tree.map(spoilt, arrays)
