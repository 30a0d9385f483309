"""Chooses Fabric's device and connects the ranks."""

import contextlib
import json
import os
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import psutil
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies import ModelParallelStrategy

from twinstep.contracts.backend import TrainerSpec
from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.ranks import LOOPBACK, World, check_devices
from twinstep.contracts.trainer import Trainer
from twinstep_lightning.nans import NanFinder
from twinstep_lightning.ports import torchrun_has_a_store
from twinstep_lightning.sharding import shard
from twinstep_lightning.trainer import LightningTrainer


class LightningBackend:
    notices: Sequence[str] = ()

    def __init__(self, fabric: Fabric) -> None:
        self.fabric = fabric
        on_gpu = fabric.device.type == "cuda"
        self.accelerator = "gpu" if on_gpu else "cpu"
        self.device_name = torch.cuda.get_device_name(fabric.device) if on_gpu else "cpu"
        self._host_group = dist.new_group(backend="gloo") if fabric.world_size > 1 else None

    def gather(self, value: Any) -> list[Any]:
        texts = [json.dumps(value)] * self.fabric.world_size
        if self._host_group:
            dist.all_gather_object(texts, texts[0], self._host_group)
        return [json.loads(text) for text in texts]

    def count_devices(self, numbers: int) -> int:
        ones = torch.ones(numbers, device=self.fabric.device)
        if self.fabric.world_size > 1:
            dist.all_reduce(ones)
        return int(ones.min())

    def peak_memory(self) -> int | None:
        on_gpu = self.accelerator == "gpu"
        return torch.cuda.max_memory_allocated(self.fabric.device) if on_gpu else None

    @contextlib.contextmanager
    def tracing(self, folder: Path) -> Iterator[None]:
        with torch.profiler.profile(record_shapes=True) as profiler:
            yield
        profiler.export_chrome_trace(str(folder / "steps.pt.trace.json.gz"))

    def trainer(self, spec: TrainerSpec) -> Trainer:
        if not spec.finds_nans:
            return LightningTrainer(spec, self.fabric)
        # The operations inside a compiled step cannot be watched.
        eager = replace(spec, backend=replace(spec.backend, compile=False))
        return cast(Trainer, NanFinder(LightningTrainer(eager, self.fabric), self.gather))


class _Started(LightningEnvironment):
    """Tells Fabric that the ranks exist, so that it neither starts any nor looks for SLURM."""

    def __init__(self, world: World) -> None:
        super().__init__()
        self._world = world

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self._world.local_rank

    def node_rank(self) -> int:
        return self._world.rank // self._world.local_size


def connect(settings: BackendConfig, world: World) -> LightningBackend:
    """Configures torch, joins the other ranks, and returns a backend on this rank's device."""
    device = _choose_device(settings, world)
    on_gpu = device.type == "cuda"
    _choose_kernels(settings, on_gpu)
    strategy: Any = "auto"
    if world.size > 1:
        _join(world, "nccl" if on_gpu else "gloo")
        strategy = ModelParallelStrategy(shard, *settings.mesh)
        # Fabric takes the entry at the local rank. The other ranks' GPUs may be hidden from it.
        strategy.parallel_devices = [device] * world.local_size
    # We do autocast and loss scaling ourselves: Fabric would round the knobs, or refuse float16.
    fabric = Fabric(
        accelerator=device.type,
        devices=[device.index] if on_gpu else 1,
        num_nodes=world.nodes,
        strategy=strategy,
        precision="32-true",
        plugins=[_Started(world)],
    )
    fabric.launch()
    return LightningBackend(fabric)


def _choose_device(settings: BackendConfig, world: World) -> torch.device:
    gpus = torch.cuda.device_count() if settings.accelerator != "cpu" else 0
    if settings.accelerator != "gpu" and not gpus:
        return torch.device("cpu")
    build = "" if torch.backends.cuda.is_built() else f"torch {torch.__version__} has no CUDA"
    check_devices(settings, world.gpus_on_node(gpus), "gpu", build)
    device = torch.device("cuda", *world.own_gpus(1, gpus))
    torch.cuda.set_device(device)
    _set_in_new_threads(device)
    return device


def _set_in_new_threads(device: torch.device) -> None:
    """Makes `device` current in each thread that starts from now on, also in those of libraries.

    CUDA's current device belongs to a thread and starts as GPU 0, so every rank's readers and
    writers would open a context there. The profiling hook is Python's only one for new threads.
    """
    process, profiler = os.getpid(), threading.getprofile()

    def at_first_call(*_: object) -> None:
        sys.setprofile(profiler)
        if os.getpid() == process:  # A forked child cannot use CUDA.
            torch.cuda.set_device(device)

    if device.index:
        threading.setprofile(at_first_call)


def _choose_kernels(settings: BackendConfig, on_gpu: bool) -> None:
    repeatable = not on_gpu if settings.deterministic is None else settings.deterministic
    torch.use_deterministic_algorithms(repeatable)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if on_gpu:
        rounded = settings.precision != "fp32"
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = rounded
        # Timing the kernels picks the fastest, and not always the same one.
        torch.backends.cudnn.benchmark = not repeatable
        if repeatable:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def _join(world: World, transport: str) -> None:
    # By itself gloo listens at the address of the host's name, which may be loopback.
    for interface, addresses in psutil.net_if_addrs().items():
        if world.own_address in (each.address for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            if world.nodes == 1:  # Between nodes, NCCL knows better which network is fastest.
                os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    if torchrun_has_a_store():
        dist.init_process_group(transport)
        return
    listener = None
    if world.rank == 0 and world.nodes == 1:
        # Left to itself, the store would listen on every interface.
        listener = socket.create_server((LOOPBACK, world.port)).detach()
    store = dist.TCPStore(
        world.address, world.port, world.size, world.rank == 0, master_listen_fd=listener
    )
    dist.init_process_group(transport, store=store, rank=world.rank, world_size=world.size)
