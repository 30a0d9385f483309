"""Chooses JAX's devices and connects its processes."""

import functools
import json
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from twinstep.contracts.backend import TrainerSpec, bridge_module, is_bridged
from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.ranks import LOOPBACK, World, check_devices
from twinstep.errors import UsageError
from twinstep.host.gpus import visible_gpus
from twinstep.host.tuning import give_threads_own_heaps, keep_freed_memory, may_keep_freed_memory
from twinstep_jax import compile_cache
from twinstep_jax.gloo_internals import listen_at
from twinstep_jax.layout import Layout
from twinstep_jax.nans import NanFinder
from twinstep_jax.trainer import JaxTrainer


class JaxBackend:
    def __init__(
        self,
        devices: list[jax.Device],
        settings: BackendConfig,
        rank: int = 0,
        notices: Sequence[str] = (),
    ) -> None:
        self.layout, self._rank = Layout(devices, settings.mesh), rank
        self.accelerator, self.device_name = devices[0].platform, devices[0].device_kind
        self.notices = notices

    def gather(self, value: Any) -> list[Any]:
        return _gather(self._rank, value)

    def count_devices(self, numbers: int) -> int:
        ones = np.ones((len(self.layout.mesh.local_devices), numbers), np.float32)
        add_rows = jax.jit(_add_rows, out_shardings=self.layout.replicated)
        return int(np.asarray(add_rows(self.layout.batch({"ones": ones})["ones"])).min())

    def peak_memory(self) -> int | None:
        statistics = [device.memory_stats() or {} for device in self.layout.mesh.local_devices]
        return max(each.get("peak_bytes_in_use", 0) for each in statistics) or None

    def tracing(self, folder: Path) -> AbstractContextManager[object]:
        return jax.profiler.trace(folder)

    def trainer(self, spec: TrainerSpec) -> JaxTrainer:
        if is_bridged(spec.definition, spec.backend):
            bridged: JaxTrainer = bridge_module("trainer").make_trainer(spec, self.layout)
            return bridged
        return (NanFinder if spec.finds_nans else JaxTrainer)(spec, self.layout)


def _add_rows(rows: jax.Array) -> jax.Array:
    return rows.sum(0)


def _gather(rank: int, value: Any) -> list[Any]:
    if jax.process_count() == 1:
        return [json.loads(json.dumps(value))]
    # On TPUs JAX numbers the processes by their chips' places, so each value carries its rank.
    text = json.dumps([rank, value]).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    # The text is padded to a power of two, since each new length compiles a program.
    padded = np.frombuffer(text.ljust(max(64, 1 << longest.bit_length())), np.uint8)
    by_rank = dict(json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded))
    return [by_rank[each] for each in range(len(by_rank))]


def connect(settings: BackendConfig, world: World) -> JaxBackend:
    """Configures JAX, joins the other processes, and returns a backend on the run's devices."""
    per_process = settings.devices // world.local_size
    _configure(settings, per_process)
    if world.size > 1:
        _join(world, per_process)
    by_process = _devices_by_process(settings, world)
    gather = functools.partial(_gather, world.rank)
    notices = compile_cache.keep_if_shared(world.rank, gather) if world.size > 1 else []
    # A rank reads the rows of the batch that its number selects, so the mesh follows the ranks.
    devices = [d for index in gather(jax.process_index()) for d in by_process[index][:per_process]]
    if devices[0].platform == "cpu":
        keep_freed_memory(settings)
    return JaxBackend(devices, settings, world.rank, notices)


def _devices_by_process(settings: BackendConfig, world: World) -> list[list[jax.Device]]:
    """Lists each process's devices, by JAX's own numbers, and refuses too few."""
    try:
        visible = jax.devices(None if settings.accelerator == "auto" else settings.accelerator)
    except RuntimeError as error:
        if settings.accelerator in ("gpu", "tpu"):
            check_devices(settings, 0, settings.accelerator, str(error).splitlines()[0])
        raise UsageError(f"JAX cannot start its devices: {str(error).splitlines()[0]}") from None
    by_process = [[d for d in visible if d.process_index == n] for n in range(jax.process_count())]
    kind = visible[0].platform
    if kind == "gpu" and (gpus := len(visible_gpus())):
        check_devices(settings, world.gpus_on_node(gpus), kind)
    check_devices(settings, min(map(len, by_process)) * world.local_size, kind)
    return by_process


def _configure(settings: BackendConfig, per_process: int) -> None:
    if settings.accelerator == "cpu":
        jax.config.update("jax_platforms", "cpu")
    if settings.deterministic:  # XLA reads its flags once, when the devices are first requested.
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_deterministic_ops=true".strip()
    if per_process > 1:
        jax.config.update("jax_num_cpu_devices", per_process)
    if may_keep_freed_memory(settings):
        # The main thread then allocates a step's working memory.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        give_threads_own_heaps()
    jax.config.update("jax_disable_jit", settings.compile is False)
    # The default on GPUs and TPUs rounds float32 products, which torch does not.
    products = {"fp32": "highest", "tf32": "tensorfloat32"}.get(settings.precision)
    jax.config.update("jax_default_matmul_precision", products)
    compile_cache.choose_folder()


def _join(world: World, per_process: int) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # It would take over SIGTERM.
    # gRPC would send the ranks' messages to the cluster's web proxy, and wait.
    direct = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy")  # noqa: SIM112
    os.environ["no_grpc_proxy"] = ",".join(filter(None, [world.address, direct]))  # noqa: SIM112
    host = f"[{world.address}]" if ":" in world.address else world.address
    jax.distributed.initialize(
        f"{host}:{world.own_port}",
        world.size,
        world.rank,
        local_device_ids=world.own_gpus(per_process, len(visible_gpus())),
        coordinator_bind_address=f"{LOOPBACK}:{world.own_port}" if world.nodes == 1 else None,
        cluster_detection_method="deactivate",
    )
    if jax.config.jax_cpu_collectives_implementation == "gloo":  # type: ignore[attr-defined]
        listen_at(world.own_address, os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0])
