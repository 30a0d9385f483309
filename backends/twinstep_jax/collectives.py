"""Gives models operations across devices, under the same names as in `twinstep_lightning`.

Under jit a twin already sees the global batch, and the compiler inserts the communication. Each
function here therefore returns its argument's values. Some tell the compiler where they belong.
"""

import jax
from jax.sharding import NamedSharding, PartitionSpec

__all__ = ["all_gather", "all_sum", "own_rows"]


def all_gather(rows: jax.Array) -> jax.Array:
    """Returns the rows of all devices, in the order of the global batch.

    Gradients flow back to the device that each row came from.
    """
    return _placed(rows, split=False)


def all_sum(partial: jax.Array) -> jax.Array:
    """Returns the sum over the global batch, given a sum over the rows that the twin sees.

    Gradients flow back to every device.
    """
    return partial


def own_rows(gathered: jax.Array) -> jax.Array:
    """Selects the rows that the twin sees from an array that covers the global batch.

    This is the inverse of `all_gather`.
    """
    return _placed(gathered, split=True)


def _placed(array: jax.Array, split: bool) -> jax.Array:
    mesh = jax.typeof(array).sharding.mesh
    if mesh.size <= 1 or (split and len(array) % mesh.size):
        return array
    axes = PartitionSpec(mesh.axis_names) if split else PartitionSpec()
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, axes))
