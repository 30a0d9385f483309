"""Connects several ranks through Fabric. One rank does without it, and starts seconds sooner."""

import os
import socket

import psutil
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies import ModelParallelStrategy

from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.ranks import LOOPBACK, World
from twinstep_lightning.ports import torchrun_has_a_store
from twinstep_lightning.sharding import shard


def launched(settings: BackendConfig, world: World, device: torch.device) -> Fabric:
    on_gpu = device.type == "cuda"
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
    return fabric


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
