"""Connects a rank to its devices and to the other ranks."""

from twinstep.contracts.backend import Backend, backend_module
from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.ranks import World
from twinstep.experiment.devices import connect_devices
from twinstep.launch.capture import hush_frameworks


def connect_rank(settings: BackendConfig, world: World) -> Backend:
    backend_module(settings.name, "backend")  # This imports the framework, and so its loggers.
    hush_frameworks()
    return connect_devices(settings, world)
