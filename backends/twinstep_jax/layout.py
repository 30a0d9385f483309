"""Places arrays on the (replica, shard) mesh of devices."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from twinstep.contracts.tensors import Lazy, Shape
from twinstep.errors import UsageError

_ALL = ("replica", "shard")


class Layout:
    def __init__(self, devices: Sequence[jax.Device], shape: tuple[int, int]) -> None:
        # A Mesh built directly has automatic axes, so that models need no sharding annotations.
        self.mesh = Mesh(np.array(devices).reshape(shape), _ALL)
        self.shards = shape[1]
        self.replicated = NamedSharding(self.mesh, P())
        self._examples = NamedSharding(self.mesh, P(_ALL))
        self._microbatches = NamedSharding(self.mesh, P(None, _ALL))

    def of_parameter(self, shape: Shape) -> NamedSharding:
        """Shards a parameter along an axis that divides evenly, or else replicates it.

        A matrix is split by rows, which are gathered without a transposition. Anything larger is
        split along its last such axis, since an earlier one may stack layers.
        """
        shards = self.shards
        axes = [axis for axis, size in enumerate(shape) if shards > 1 and size % shards == 0]
        if not axes:
            return self.replicated
        axis = axes[0] if len(shape) == 2 else axes[-1]
        return NamedSharding(self.mesh, P(*[None] * axis, "shard"))

    def of_batch(self, microbatches: int) -> NamedSharding:
        return self._examples if microbatches == 1 else self._microbatches

    def batch(self, rows: Mapping[str, np.ndarray], microbatches: int = 1) -> dict[str, Any]:
        """Builds the global batch from this process's rows. Micro-batches become a leading axis."""
        # A device cannot hold text, so such a column keeps its place and has no content.
        rows = {n: np.zeros((len(a), 0)) if a.dtype.kind == "U" else a for n, a in rows.items()}
        refuse_wide_integers(rows)
        sharding = self.of_batch(microbatches)
        if microbatches > 1:
            rows = {name: a.reshape(microbatches, -1, *a.shape[1:]) for name, a in rows.items()}
        if self.mesh.size == 1:
            return dict(rows)  # jit's own transfer is quicker than `device_put`.
        if jax.process_count() == 1:
            return dict(jax.device_put(rows, sharding))
        return {n: jax.make_array_from_process_local_data(sharding, a) for n, a in rows.items()}


def refuse_wide_integers(rows: Mapping[str, np.ndarray]) -> None:
    for name, column in rows.items():
        if column.dtype.kind in "iu" and column.itemsize == 8 and column.size:
            held = jax.dtypes.canonicalize_dtype(column.dtype)
            if (lost := column.astype(held) != column).any():
                raise UsageError(
                    f"The batch's {name!r} holds {column[lost][0]}, and JAX keeps it as {held}, "
                    "which would wrap around. Subtract an offset, leave the column out, or use "
                    "backend=lightning."
                )


def place(tensor: Lazy, sharding: NamedSharding, dtype: np.dtype) -> jax.Array:
    """Puts a tensor on the devices, and reads only the block that this process's devices hold."""
    indices = sharding.addressable_devices_indices_map(tensor.shape)
    bounds = {
        device: [each.indices(n)[:2] for each, n in zip(index or (), tensor.shape, strict=True)]
        for device, index in indices.items()
    }
    hull = [
        (min(b[0] for b in axis), max(b[1] for b in axis))
        for axis in zip(*bounds.values(), strict=True)
    ]
    block = tensor.read([slice(*each) for each in hull])

    def shard(index: tuple[slice, ...] | None) -> np.ndarray:
        spans = zip(index or (), tensor.shape, hull, strict=True)
        moved = [(each.indices(n)[:2], low) for each, n, (low, _) in spans]
        return np.array(block[tuple(slice(a - low, b - low) for (a, b), low in moved)], dtype)

    return jax.make_array_from_callback(tensor.shape, sharding, shard)
