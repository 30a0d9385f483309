"""Defines per-example GAN and contrastive losses in JAX. `torch_losses` has the same."""

import jax.numpy as jnp
from jax import Array
from jax.nn import logsumexp, relu

from twinstep_jax.collectives import all_gather

_NEVER = -1e9


def per_example(values: Array) -> Array:
    """Returns each example's mean over all other axes, in float32."""
    return values.reshape(len(values), -1).astype(jnp.float32).mean(1)


def hinge(real: Array, fake: Array) -> Array:
    """Returns a discriminator's hinge loss, given its logits for real and fake inputs."""
    return per_example(relu(1 - real)) + per_example(relu(1 + fake))


def similarities(x: Array, y: Array, valid: Array | None = None) -> Array:
    """Returns the dot product of each row of `x` with the rows of `y` from every device.

    Rows of `y` that are not `valid` get a very negative value, so that a softmax ignores them.
    """
    logits = x.astype(jnp.float32) @ all_gather(y.astype(jnp.float32)).T
    return logits if valid is None else jnp.where(all_gather(valid) == 0, _NEVER, logits)


def contrastive(
    x: Array,
    y: Array,
    valid: Array | None = None,
    extra: Array | None = None,
    extra_valid: Array | None = None,
) -> Array:
    """Returns the contrastive loss of paired rows, with negatives from the global batch.

    The loss is the mean of both directions' cross-entropies. The rows must already be scaled by the
    inverse temperature. `extra` holds further negatives for `x`.
    """
    forward, backward = similarities(x, y, valid), similarities(y, x, valid)
    if extra is not None:
        forward = jnp.concatenate([forward, similarities(x, extra, extra_valid)], 1)
    matched = (x.astype(jnp.float32) * y.astype(jnp.float32)).sum(1)
    return (logsumexp(forward, 1) + logsumexp(backward, 1)) / 2 - matched
