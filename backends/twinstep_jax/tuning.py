"""Makes a step faster on the current device, without changing its maths."""

import contextlib
import math
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import jax
from flax import nnx
from jax import lax

from twinstep.contracts.backend_config import BackendConfig
from twinstep_jax import convolution
from twinstep_jax.norms import GroupNorm

_FOR_CPU = ContextVar("for_cpu", default=True)


@contextlib.contextmanager
def for_cpu(meant: bool) -> Iterator[None]:
    """Says whether what is traced on a CPU, while this is entered, is also meant to run there."""
    token = _FOR_CPU.set(meant)
    try:
        yield
    finally:
        _FOR_CPU.reset(token)


def is_for_cpu() -> bool:
    return jax.default_backend() == "cpu" and _FOR_CPU.get()


def speed_up(module: nnx.Module, training: bool = True) -> None:
    if not is_for_cpu():
        return
    for _, layer in nnx.iter_modules(module):
        if isinstance(layer, nnx.Conv):
            convolution.speed_up(layer)
        elif isinstance(layer, nnx.Linear) and layer.dot_general is lax.dot_general:
            layer.dot_general = _on_rows
        elif isinstance(layer, GroupNorm):
            layer.fused = training


def _on_rows(x: jax.Array, kernel: jax.Array, axes: Any, **options: Any) -> jax.Array:
    """Applies a linear layer with the leading axes of `x` flattened into one.

    The kernel's gradient then needs no copy of `x` or of the gradient at the output.
    """
    if x.ndim <= 2 or options.get("out_sharding") or axes != (((x.ndim - 1,), (0,)), ((), ())):
        return lax.dot_general(x, kernel, axes, **options)
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    y = lax.dot_general(rows, kernel, (((1,), (0,)), ((), ())), **options)
    return y.reshape(*x.shape[:-1], kernel.shape[1])


def compiler_options(settings: BackendConfig) -> dict[str, Any] | None:
    """Keeps XLA from copying the state, and from spending what sharding and recomputation save."""
    options: dict[str, Any] = {}
    sharded = settings.mesh[1] > 1
    compiles_quickly = "--xla_backend_optimization_level=0" in os.environ.get("XLA_FLAGS", "")
    if jax.default_backend() == "cpu" and not compiles_quickly:
        # The default analysis is quicker, and copies an optimizer's moments in each step.
        options["xla_cpu_copy_insertion_use_region_analysis"] = True
    if (sharded or settings.activation_checkpointing) and jax.default_backend() == "cpu":
        # The default favours concurrency: it gathers every weight and recomputes every block early.
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    if sharded and settings.reshard and settings.microbatches > 1:
        # One pass gathers all weights before the loop, and the other keeps all gradients whole.
        passes = "while-loop-invariant-code-motion", "cpu-all-reduce-combiner"
        options["xla_disable_hlo_passes"] = ",".join(passes)
    return options or None
