"""What makes a step quicker on the device at hand, and leaves its maths alone."""

from typing import Any

import jax
from flax import nnx

from twinstep_jax import convolution


def speed_up(module: nnx.Module) -> None:
    for _, layer in nnx.iter_modules(module):
        if isinstance(layer, nnx.Conv):
            convolution.speed_up(layer)


def compiler_options() -> dict[str, Any] | None:
    """Left to favour concurrency, XLA on a CPU computes values long before they are used.

    They have left the cache by then, and recomputing a block saves no memory.
    """
    if jax.default_backend() == "cpu":
        return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    return None
