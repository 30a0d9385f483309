"""Connects a rank to its devices and to the other ranks."""

from dataclasses import replace

from twinstep.contracts.backend import Backend, backend_module
from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.ranks import World
from twinstep.experiment.devices import connect_devices
from twinstep.launch.capture import hush_frameworks
from twinstep.launch.rendezvous import patience, roll_call


def meet_ranks(settings: BackendConfig, world: World) -> World:
    """Waits for the other ranks, if torchrun or srun started them."""
    if world.launcher == "torchrun" and world.size > 1:
        port = backend_module(settings.name, "ports").spare_port(world, patience())
        world = replace(world, spare_port=port)
    return roll_call(world)


def connect_rank(settings: BackendConfig, world: World) -> Backend:
    backend_module(settings.name, "backend")  # This imports the framework, and so its loggers.
    hush_frameworks()
    return connect_devices(settings, world)
