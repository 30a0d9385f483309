"""What models need across devices, under the same names as in `twinstep_lightning`.

Under jit a twin already sees the global batch, and the compiler inserts the communication.
"""

import jax


def all_gather(rows: jax.Array) -> jax.Array:
    """Every device's rows, in the order of the global batch. Gradients flow back to each."""
    return rows


def all_sum(partial: jax.Array) -> jax.Array:
    """The sum over the global batch, given a sum over the rows that the twin sees."""
    return partial


def own_rows(gathered: jax.Array) -> jax.Array:
    """Of an array with a row for each example of the global batch, those that the twin sees."""
    return gathered
