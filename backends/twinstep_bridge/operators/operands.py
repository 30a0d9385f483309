"""Reads operators' arguments as torch does: numbers, types and dimensions."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import fx

aten = torch.ops.aten
Out = jax.ShapeDtypeStruct
Dims = Sequence[int] | int | None
INT32 = np.iinfo(np.int32)


def is_inexact(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def working_type(dtype: Any) -> np.dtype:
    """Returns the type that torch computes in, which is float32 for the narrower floats."""
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4
    return jnp.dtype(jnp.float32 if is_narrow else dtype)


def cast(value: Any, dtype: Any) -> Array:
    """Converts an array or a number. A whole number that needs more than 32 bits is refused."""
    dtype = jnp.dtype(dtype)
    if isinstance(value, int | float | complex):
        if dtype.kind in "iu" and not INT32.min <= value.real <= INT32.max:
            raise NotImplementedError(f"the number {value}, while JAX has 32-bit integers")
        with np.errstate(over="ignore"):
            return jnp.asarray(np.array(value).astype(dtype))
    if value.dtype.kind == "c" and dtype.kind not in "cb":
        value = value.real
    if is_inexact(value.dtype) and dtype.kind in "iu" and dtype.itemsize < 4:
        value = value.astype(jnp.int32)  # torch wraps around, where XLA would saturate.
    return value != 0 if dtype.kind == "b" != value.dtype.kind else value.astype(dtype)


def operand(value: Any, dtype: Any) -> Array:
    """Converts to the working type of `dtype`. Only arrays are rounded to `dtype` on the way."""
    return cast(cast(value, dtype) if hasattr(value, "dtype") else value, working_type(dtype))


def promoted(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a lowering that gives `function` all its arguments in the result's working type."""
    return lambda *arguments, out: function(*(operand(each, out.dtype) for each in arguments))


def recorded(node: fx.Node, position: int) -> Any:
    """Returns an argument as it was traced, with torch's own type and strides."""
    return fx.node.map_arg(node.args[position], lambda each: each.meta["val"])


def axis_of(x: Array, dim: int) -> int:
    return dim % max(x.ndim, 1)


def axes_of(x: Array, dims: Dims) -> tuple[int, ...]:
    """Takes no dimensions for all of them. torch lets a scalar be reduced over 0 or -1."""
    dims = [dims] if isinstance(dims, int) else dims
    return tuple(each % x.ndim for each in dims) if dims and x.ndim else tuple(range(x.ndim))


def along(x: Array, dim: int, index: Any) -> tuple[Any, ...]:
    """Returns the subscript that applies `index` to one dimension."""
    return *[slice(None)] * axis_of(x, dim), index
