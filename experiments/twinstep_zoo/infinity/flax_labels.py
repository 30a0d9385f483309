"""Scores and samples the output head's classes in JAX.

Logits are (batch, token, head, class). There is a two-class head for each bit or, with index
labels, one head for all of a token's bits.
"""

import jax
import jax.numpy as jnp
from jax import Array


def as_classes(bits: Array, heads: int) -> Array:
    """Packs each head's bits into a class index, with the first bit as the most significant."""
    bits = bits.reshape(*bits.shape[:-1], heads, -1).astype(jnp.int32)
    return (bits << _places(bits.shape[-1])).sum(-1)


def as_bits(classes: Array, count: int) -> Array:
    places = _places(count // classes.shape[-1])
    return ((classes[..., None] >> places) & 1).reshape(*classes.shape[:-1], count).astype(bool)


def _places(count: int) -> Array:
    return jnp.arange(count - 1, -1, -1)


def cross_entropies(logits: Array, bits: Array) -> tuple[Array, Array]:
    """Returns each token's cross-entropy against its label and against a uniform target.

    Both are averaged over heads.
    """
    scores = jax.nn.log_softmax(logits)
    chosen = scores * jax.nn.one_hot(as_classes(bits, logits.shape[2]), logits.shape[3])
    return -chosen.sum(3).mean(2), -scores.mean((2, 3))


def drawn(logits: Array, uniform: Array, top_p: float) -> Array:
    """Samples a class for each head by nucleus sampling, from the random numbers in `uniform`.

    The rarest classes, whose probabilities sum to at most 1 − `top_p`, are never drawn.
    """
    chances = jax.nn.softmax(logits)
    rising = jnp.sort(chances)
    removed = (rising.cumsum(-1)[..., :-1] <= 1 - top_p).sum(-1, keepdims=True)
    chances = chances * (chances >= jnp.take_along_axis(rising, removed, -1))
    at_least = chances[..., ::-1].cumsum(-1)
    return (uniform[..., None] * at_least[..., -1:] < at_least[..., :-1]).sum(-1)
