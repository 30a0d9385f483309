"""Finds a process's place among the ranks that torchrun or srun started, and checks the layout."""

import contextlib
import os
import socket
import subprocess
from collections.abc import Mapping
from dataclasses import replace

from twinstep import terminal
from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.ranks import LOOPBACK, World
from twinstep.errors import UsageError

_SLURM_SPECIAL_STEPS = 0xFFFFFFF0
_TORCHRUN_NUMBERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as server:
        return int(server.getsockname()[1])


def detect(env: Mapping[str, str] = os.environ) -> World | None:
    """Returns the place that `torchrun` or `srun` has given this process, if either has.

    Images, notebooks and shells leave `RANK` and `WORLD_SIZE` behind. Unless torchrun set them,
    srun's own variables come first, and they count only beside a `MASTER_ADDR`.
    """
    if "TORCHELASTIC_RUN_ID" in env and "RANK" in env:
        return _from_torchrun(env)
    if place := _from_srun(env):
        return place
    if "RANK" not in env or env.get("WORLD_SIZE", "1") in ("", "1"):
        return None
    if "MASTER_ADDR" in env:
        return _from_torchrun(env)
    terminal.warn(
        f"RANK={env['RANK']} and WORLD_SIZE={env['WORLD_SIZE']} are ignored, because MASTER_ADDR "
        "is not set. This command starts its own ranks."
    )
    return None


def forget_torchrun() -> None:
    """Removes torchrun's variables from a process that has only inherited them."""
    for name in list(os.environ):
        if name in _TORCHRUN_NUMBERS or name.startswith("TORCHELASTIC_"):
            del os.environ[name]


def _from_torchrun(env: Mapping[str, str]) -> World:
    given = {name: env[name] for name in (*_TORCHRUN_NUMBERS, "MASTER_PORT") if name in env}
    with contextlib.suppress(KeyError, ValueError):
        rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
        local = int(env.get("LOCAL_RANK", rank)), int(env.get("LOCAL_WORLD_SIZE", size))
        address = env["MASTER_ADDR"] if local[1] < size else LOOPBACK
        port = int(env.get("MASTER_PORT", 29500))
        if 0 <= rank < size and 0 <= local[0] < local[1] and size % local[1] == 0:
            return World(rank, size, *local, address, port, "torchrun")
    raise UsageError(
        f"{' '.join(f'{name}={value}' for name, value in given.items())} is not a place among "
        "ranks on equal nodes. If no launcher set these variables, unset them."
    )


def _from_srun(env: Mapping[str, str]) -> World | None:
    step, size = int(env.get("SLURM_STEP_ID", -1)), int(env.get("SLURM_STEP_NUM_TASKS", 1))
    # A lone task, such as an interactive shell, starts its own ranks.
    if not 0 <= step < _SLURM_SPECIAL_STEPS or size == 1:
        return None
    nodes = int(env["SLURM_STEP_NUM_NODES"])
    if size % nodes:
        raise UsageError(f"srun started {size} tasks, which do not divide among {nodes} nodes.")
    address = LOOPBACK
    if nodes > 1:
        address = env.get("TWINSTEP_ADDRESS") or _first_host(env["SLURM_STEP_NODELIST"])
    # Below the range that the kernel hands out, and different for each job, step and restart.
    turn = 16 * int(env["SLURM_JOB_ID"]) + step + 7 * int(env.get("SLURM_RESTART_COUNT", 0))
    rank, local_rank = int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"])
    return World(rank, size, local_rank, size // nodes, address, 10000 + turn % 9973, "srun")


def _first_host(nodelist: str) -> str:
    command = ["scontrol", "show", "hostnames", nodelist]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[0]


def fitted(settings: BackendConfig, world: World) -> BackendConfig:
    """Fits the settings to ranks that another launcher started.

    Unset counts follow the launcher.
    """
    if settings.total_devices == 1:
        settings = replace(settings, devices=world.local_size, nodes=world.nodes)
    if (
        settings.name == "jax"
        and not settings.processes
        and not settings.devices % world.local_size
    ):
        settings = replace(settings, processes=world.local_size)
    if (settings.nodes, settings.processes_per_node) != (world.nodes, world.local_size):
        raise UsageError(
            f"backend.nodes={settings.nodes} with backend.devices={settings.devices} needs "
            f"{settings.nodes * settings.processes_per_node} tasks, but {world.launcher} started "
            f"{world.size}, on {world.nodes} node(s)."
        )
    return settings


def check_one_machine(settings: BackendConfig) -> None:
    if settings.nodes > 1:
        raise UsageError(
            f"backend.nodes={settings.nodes}, but this command runs on 1. Add "
            "hydra/launcher=slurm, or start it on each node with srun or torchrun."
        )
