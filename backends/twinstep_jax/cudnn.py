"""Calls cuDNN's fused attention, and says when it can be called."""

import jax
import jax.numpy as jnp
from jax import Array

_FEWEST_TOKENS = 64
"""Keeps the kernel from very short sequences, some of which its backward pass refuses."""


def is_available() -> bool:
    """Says whether JAX runs on an Ampere GPU or a later one.

    JAX asks cuDNN for its version while tracing, so other machines cannot even trace the kernel.
    """
    device = jax.local_devices()[0]
    return "cuda" in device.client.platform_version and float(device.compute_capability) >= 8


def supports(q: Array, k: Array, v: Array) -> bool:
    """Says whether the kernel takes these arrays on every GPU that has it."""
    channels = q.shape[3]
    return (
        v.dtype in (jnp.bfloat16, jnp.float16)
        and channels == v.shape[3]
        and channels % 8 == 0
        and channels <= 128
        and min(q.shape[1], k.shape[1]) >= _FEWEST_TOKENS
        and is_available()
    )


def attend(
    q: Array, k: Array, v: Array, causal: bool, key_lengths: Array | None, scale: float
) -> Array:
    queries, keys = q.shape[1], k.shape[1]
    if key_lengths is not None:
        # Zeroed padding has a zero gradient, whatever the kernel leaves there. It also gives zeros
        # to an example without keys, which attends to one key of padding instead.
        real = (jnp.arange(keys) < key_lengths[:, None])[..., None, None]
        k, v = jnp.where(real, k, 0), jnp.where(real, v, 0)
        key_lengths = _beside(q, key_lengths.clip(1, keys))
    elif keys % 2:
        key_lengths = _beside(q, keys)
    q, k, v = _even(q), _even(k), _even(v)
    mixed = jax.nn.dot_product_attention(
        q,
        k,
        v,
        scale=scale,
        is_causal=causal,
        query_seq_lengths=None if key_lengths is None else _beside(q, q.shape[1]),
        key_value_seq_lengths=key_lengths,
        implementation="cudnn",
    )
    return mixed[:, :queries]


def _even(x: Array) -> Array:
    """Pads to an even number of tokens, since JAX refuses the kernel's gradient for an odd one."""
    return jnp.pad(x, [(0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0)])


def _beside(q: Array, lengths: Array | int) -> Array:
    """Returns `lengths`, which are at least 1, split over devices as the batch of `q` is.

    JAX's rule for the kernel does not split them, so a device could read another's lengths. The
    maximum changes no value, and ties them to `q` in a way that XLA cannot simplify away.
    """
    return jnp.maximum(lengths, q[:, 0, 0, 0] > 0).astype(jnp.int32)
