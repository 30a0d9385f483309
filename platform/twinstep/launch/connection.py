"""Connects a rank to its devices and to the other ranks."""

from dataclasses import replace

from twinstep.contracts.backend import Backend, backend_module, connect
from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.ranks import World
from twinstep.errors import UsageError
from twinstep.host.gpus import gpu_request
from twinstep.launch.capture import hush_frameworks


def connect_rank(settings: BackendConfig, world: World) -> Backend:
    """Imports the framework and connects. In a job that asked for GPUs, `auto` means `gpu`."""
    backend_module(settings.name, "backend")
    hush_frameworks()
    if settings.accelerator != "auto" or not (request := gpu_request()):
        return connect(settings, world)
    try:
        return connect(replace(settings, accelerator="gpu"), world)
    except UsageError as error:
        raise UsageError(
            f"This job asked SLURM for GPUs ({request}), so it does not fall back on CPUs. {error}"
        ) from None
