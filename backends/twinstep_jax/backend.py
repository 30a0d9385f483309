"""Chooses JAX's devices and connects its processes."""

import json
import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from twinstep.contracts.backend import TrainerSpec
from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.ranks import LOOPBACK, World, check_devices
from twinstep.errors import UsageError
from twinstep.host.cache import cache_folder
from twinstep_jax.layout import Layout
from twinstep_jax.trainer import JaxTrainer


class JaxBackend:
    def __init__(self, devices: list[jax.Device], settings: BackendConfig) -> None:
        self.layout = Layout(devices, settings.mesh)
        self.accelerator, self.device_name = devices[0].platform, devices[0].device_kind

    def gather(self, value: Any) -> list[Any]:
        if jax.process_count() == 1:
            return [json.loads(json.dumps(value))]
        text = json.dumps(value).encode()
        longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
        # The text is padded to a power of two, since each new length compiles a program.
        padded = np.frombuffer(text.ljust(max(64, 1 << longest.bit_length())), np.uint8)
        return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]

    def peak_memory(self) -> int | None:
        statistics = [device.memory_stats() or {} for device in self.layout.mesh.local_devices]
        return max(each.get("peak_bytes_in_use", 0) for each in statistics) or None

    def tracing(self, folder: Path) -> AbstractContextManager[object]:
        return jax.profiler.trace(folder)

    def trainer(self, spec: TrainerSpec) -> JaxTrainer:
        return JaxTrainer(spec, self.layout)


def connect(settings: BackendConfig, world: World) -> JaxBackend:
    """Configures JAX, joins the other processes, and returns a backend on the run's devices."""
    per_process = settings.devices // world.local_size
    _configure(settings, per_process)
    if world.size > 1:
        _join(world, per_process)
    try:
        visible = jax.devices(None if settings.accelerator == "auto" else settings.accelerator)
    except RuntimeError as error:
        raise UsageError(
            f"backend.accelerator={settings.accelerator} asks for {settings.devices} device(s), "
            f"but JAX sees 0: {str(error).splitlines()[0]}"
        ) from None
    by_process = [[d for d in visible if d.process_index == n] for n in range(jax.process_count())]
    check_devices(settings, min(map(len, by_process)) * world.local_size, visible[0].platform)
    return JaxBackend([device for each in by_process for device in each[:per_process]], settings)


def _configure(settings: BackendConfig, per_process: int) -> None:
    if settings.accelerator == "cpu":
        jax.config.update("jax_platforms", "cpu")
    if settings.deterministic:  # XLA reads its flags once, when the devices are first requested.
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_deterministic_ops=true".strip()
    if per_process > 1:
        jax.config.update("jax_num_cpu_devices", per_process)
    jax.config.update("jax_disable_jit", settings.compile is False)
    # The default on GPUs and TPUs rounds float32 products, which torch does not.
    products = {"fp32": "highest", "tf32": "tensorfloat32"}.get(settings.precision)
    jax.config.update("jax_default_matmul_precision", products)
    if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def _join(world: World, per_process: int) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # It would take over SIGTERM.
    port = world.port + (world.launcher == "torchrun")  # torchrun's store occupies world.port.
    first = world.local_rank * per_process
    jax.distributed.initialize(
        f"{world.address}:{port}",
        world.size,
        world.rank,
        local_device_ids=list(range(first, first + per_process)),
        coordinator_bind_address=f"{LOOPBACK}:{port}" if world.nodes == 1 else None,
        cluster_detection_method="deactivate",
    )
