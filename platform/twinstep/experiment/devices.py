"""Connects a backend to the kind of device that the job asked for."""

from dataclasses import replace

from twinstep.contracts.backend import Backend, connect
from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.ranks import World
from twinstep.errors import UsageError
from twinstep.host.gpus import gpu_request


def connect_devices(settings: BackendConfig, world: World) -> Backend:
    """Connects the backend. In a SLURM job that asked for GPUs, `auto` means `gpu`."""
    if settings.accelerator != "auto" or not (request := gpu_request()):
        return connect(settings, world)
    try:
        return connect(replace(settings, accelerator="gpu"), world)
    except UsageError as error:
        raise UsageError(
            f"This job asked SLURM for GPUs ({request}), so it does not fall back on CPUs. {error}"
        ) from None
