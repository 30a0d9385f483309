"""Computes attention on any device, a block of queries at a time.

The heads come before the tokens here, since XLA would otherwise transpose the scores repeatedly on
a CPU. The batch stays the first axis of every array, so that no device needs another's rows.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from twinstep.contracts.attention import is_short

_BLOCK = 128
_NEVER = -1e30


class Mask(NamedTuple):
    """Describes a mask. All fields but `bias` are (batch or 1, token or 1)."""

    ends: Array | None = None
    """Counts the keys that each query may attend to, from the first."""
    query_segments: Array | None = None
    key_segments: Array | None = None
    bias: Array | None = None
    """Is (batch, head, query, key), any of which may be 1. It is added to the scores, or if it is
    boolean, it says which keys are allowed. Only `attend_at_once` gives its gradient."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Noise:
    """Describes the dropout of the weights."""

    key: Array
    rate: float = field(metadata={"static": True})


def attend(q: Array, k: Array, v: Array, mask: Mask, noise: Noise | None = None) -> Array:
    """Applies attention to arrays of shape (batch, token, head, channel). `q` is already scaled."""
    kernel = _at_once if is_short(q.shape[1], k.shape[1]) else _in_blocks
    return kernel(q.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2), mask, noise).swapaxes(1, 2)


def attend_at_once(q: Array, k: Array, v: Array, mask: Mask) -> Array:
    """Is like `attend`, but holds all the scores, however long the sequences are."""
    return _at_once(q.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2), mask, None).swapaxes(1, 2)


def _at_once(q: Array, k: Array, v: Array, mask: Mask, noise: Noise | None) -> Array:
    scores = jnp.einsum("bhid,bhjd->bhij", q, k, preferred_element_type=jnp.float32)
    # A bias may hold the lowest float, and its keys still count if there are no others.
    never = _NEVER if mask.bias is None else -jnp.inf
    if mask.bias is not None:
        is_boolean = mask.bias.dtype == bool
        scores = jnp.where(mask.bias, scores, never) if is_boolean else scores + mask.bias
    if mask.ends is not None:
        scores = jnp.where(jnp.arange(k.shape[2]) < mask.ends[:, None, :, None], scores, never)
    if mask.query_segments is not None and mask.key_segments is not None:
        same = mask.query_segments[:, None, :, None] == mask.key_segments[:, None, None]
        scores = jnp.where(same, scores, never)
    highest = lax.stop_gradient(scores.max(-1, keepdims=True))
    shift = highest if mask.bias is None else jnp.where(highest == never, 0, highest)
    weights = jnp.exp(scores - shift)
    total = weights.sum(-1, keepdims=True)
    if mask.bias is not None:
        total = jnp.where(highest == never, 1, total)
    if noise:
        weights *= nnx.Dropout(noise.rate)(jnp.ones(weights.shape[2:]), rngs=noise.key)
    mixed = jnp.matmul(weights.astype(v.dtype), v, preferred_element_type=jnp.float32) / total
    return (mixed if mask.ends is None else mixed * (highest > never)).astype(v.dtype)


@jax.jit  # A model's layers have the same shapes, and so share one trace.
def _in_blocks(q: Array, k: Array, v: Array, mask: Mask, noise: Noise | None) -> Array:
    queries, (count, size) = q.shape[2], _blocks(q.shape[2])
    padding = 0, count * size - queries

    def padded(rows: Array | None) -> Array | None:
        if rows is None:
            return None
        return jnp.pad(jnp.broadcast_to(rows, (len(rows), queries)), [(0, 0), padding])

    mask = mask._replace(ends=padded(mask.ends), query_segments=padded(mask.query_segments))
    if mask.bias is not None and mask.bias.shape[2] > 1:
        mask = mask._replace(bias=jnp.pad(mask.bias, [(0, 0), (0, 0), padding, (0, 0)]))
    return _looped(jnp.pad(q, [(0, 0), (0, 0), padding, (0, 0)]), k, v, mask, noise)[:, :, :queries]


def _blocks(queries: int) -> tuple[int, int]:
    """Returns the number and the size of the equal blocks that need the least padding."""
    count = -(-queries // _BLOCK)
    return count, -(-queries // count)


def _of_block(mask: Mask, noise: Noise | None, start: Array, size: int) -> tuple[Mask, Any]:
    ends, segments = (
        None if rows is None else lax.dynamic_slice_in_dim(rows, start, size, 1)
        for rows in (mask.ends, mask.query_segments)
    )
    own = noise and replace(noise, key=jax.random.fold_in(noise.key, start))
    bias = mask.bias
    if bias is not None and bias.shape[2] > 1:
        bias = lax.dynamic_slice_in_dim(bias, start, size, 2)
    return Mask(ends, segments, mask.key_segments, bias), own


@jax.custom_vjp
def _looped(q: Array, k: Array, v: Array, mask: Mask, noise: Noise | None) -> Array:
    count, size = _blocks(q.shape[2])

    def add_block(number: Array, mixed: Array) -> Array:
        start = number * size
        rows = lax.dynamic_slice_in_dim(q, start, size, 2)
        block = _at_once(rows, k, v, *_of_block(mask, noise, start, size))
        return lax.dynamic_update_slice_in_dim(mixed, block, start, 2)

    return lax.fori_loop(0, count, add_block, jnp.zeros_like(v, shape=(*q.shape[:3], v.shape[3])))


def _forward(*inputs: Any) -> tuple[Array, tuple[Any, ...]]:
    return _looped(*inputs), inputs


def _backward(inputs: tuple[Any, ...], slope: Array) -> tuple[Array | None, ...]:
    q, k, v, mask, noise = inputs
    count, size = _blocks(q.shape[2])

    def add_block(number: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        start = number * size
        rows, own_slope = (lax.dynamic_slice_in_dim(each, start, size, 2) for each in (q, slope))
        rest = _of_block(mask, noise, start, size)
        _, pull_back = jax.vjp(lambda q, k, v: _at_once(q, k, v, *rest), rows, k, v)
        dq, dk, dv = pull_back(own_slope)
        return lax.dynamic_update_slice_in_dim(sums[0], dq, start, 2), sums[1] + dk, sums[2] + dv

    # A sum over many blocks would lose its small terms in 16 bits.
    zeros = jnp.zeros_like(q), jnp.zeros_like(k, jnp.float32), jnp.zeros_like(v, jnp.float32)
    dq, dk, dv = lax.fori_loop(0, count, add_block, zeros)
    return dq, dk.astype(k.dtype), dv.astype(v.dtype), None, None


_looped.defvjp(_forward, _backward)
