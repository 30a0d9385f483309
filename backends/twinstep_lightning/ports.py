"""Chooses the port at which ranks that torchrun started meet."""

import os
import socket
from datetime import timedelta

import torch.distributed as dist

from twinstep.contracts.ranks import LOOPBACK, World
from twinstep.errors import RunError


def spare_port(world: World, patience: float) -> int:
    """Returns a free port on rank 0's node, which rank 0 announces in torchrun's store."""
    if not torchrun_has_a_store():
        return world.port
    key = f"twinstep/port/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    try:
        store = dist.TCPStore(world.address, world.port, timeout=timedelta(seconds=patience))
        # A command that trains several runs meets several times.
        key += f"/{store.add(f'{key}/rank/{world.rank}', 1)}"
        if world.rank == 0:
            with socket.create_server((LOOPBACK, 0)) as server:
                store.set(key, str(server.getsockname()[1]))
        return int(store.get(key))
    except dist.DistError:
        raise RunError(
            f"Rank {world.rank} on {socket.gethostname()} has not heard from rank 0 at "
            f"{world.address}:{world.port} in {patience:g} seconds. See whether that rank failed "
            "as it started."
        ) from None


def torchrun_has_a_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
