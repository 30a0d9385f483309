"""GAN and contrastive losses in JAX, each with a value per row. See also `torch_losses`."""

import jax.numpy as jnp
from jax import Array
from jax.nn import logsumexp, relu

from twinstep_jax.collectives import all_gather

_NEVER = -1e9


def per_example(values: Array) -> Array:
    return values.reshape(len(values), -1).astype(jnp.float32).mean(1)


def hinge(real: Array, fake: Array) -> Array:
    """A discriminator's loss, from its logits."""
    return per_example(relu(1 - real)) + per_example(relu(1 + fake))


def similarities(x: Array, y: Array, valid: Array | None = None) -> Array:
    """Of each row of `x` with every device's rows of `y`. Those that are not `valid` never win."""
    logits = x.astype(jnp.float32) @ all_gather(y.astype(jnp.float32)).T
    return logits if valid is None else jnp.where(all_gather(valid) == 0, _NEVER, logits)


def contrastive(
    x: Array,
    y: Array,
    valid: Array | None = None,
    extra: Array | None = None,
    extra_valid: Array | None = None,
) -> Array:
    """The mean of both directions' cross-entropies for pairs of rows, over the global batch.

    The rows are scaled already. `extra` holds further negatives for `x`.
    """
    forward, backward = similarities(x, y, valid), similarities(y, x, valid)
    if extra is not None:
        forward = jnp.concatenate([forward, similarities(x, extra, extra_valid)], 1)
    matched = (x.astype(jnp.float32) * y.astype(jnp.float32)).sum(1)
    return (logsumexp(forward, 1) + logsumexp(backward, 1)) / 2 - matched
