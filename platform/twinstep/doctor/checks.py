"""Makes each of the checks, on one rank. Those that take a backend are made by all together."""

import shlex
import socket
import tempfile
import time
from collections import Counter
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from twinstep.config.schema import TrackerConfig
from twinstep.contracts.backend import Backend
from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.ranks import World
from twinstep.doctor.findings import Finding
from twinstep.errors import RunError, UsageError, import_extra, listing
from twinstep.host.gpus import installed_gpus
from twinstep.host.sharing import nearest_existing, ranks_apart
from twinstep.runs import provenance
from twinstep.training.overview import idle_gpu

_NUMBERS = 4 * 2**20


def versions() -> Finding:
    """Compares the installed libraries with the ranges that Twinstep declares."""
    found, unmet = provenance.versions(), {}
    declared = metadata.requires("twinstep") if "twinstep" in found else None
    for requirement in map(Requirement, declared or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            installed = next(iter(metadata.distributions(name=requirement.name)), None)
            if not installed or not requirement.specifier.contains(installed.version, True):
                requirement.marker = None
                unmet[str(requirement)] = installed and installed.version
    if unmet:
        lacking = listing(f"{wanted} (found {version})" for wanted, version in unmet.items())
        raise UsageError(
            f"{socket.gethostname()} lacks {lacking}. Run: pip install {shlex.join(unmet)}"
        )
    return Finding("versions", "ok", ", ".join(" ".join(pair) for pair in found.items()))


def same_versions(backend: Backend) -> None:
    (first, expected), *others = backend.gather([socket.gethostname(), provenance.versions()])
    for host, found in others:
        if names := [n for n in expected | found if expected.get(n) != found.get(n)]:
            raise RunError(
                f"{host} has {names[0]} {found.get(names[0])}, but {first} has "
                f"{expected.get(names[0])}. Use the same environment on every node."
            )


def devices(settings: BackendConfig, backend: Backend) -> Finding:
    each = settings.devices // settings.processes_per_node
    kinds = Counter(backend.gather(backend.device_name))
    found = " and ".join(f"{ranks * each} × {name}" for name, ranks in kinds.items())
    text = f"{settings.name} has {found} on {settings.nodes} node(s)."
    if backend.accelerator == "cpu" and settings.accelerator != "cpu" and installed_gpus():
        return Finding("devices", "FAIL", f"{text} {idle_gpu(settings)}")
    if len(kinds) > 1:
        slowest = "The slowest sets the pace. hydra.launcher.constraint chooses one kind."
        return Finding("devices", "warn", f"{text} {slowest}")
    return Finding("devices", "ok", text)


def collectives(settings: BackendConfig, world: World, backend: Backend) -> Finding:
    backend.count_devices(_NUMBERS)  # This compiles, and opens the connections.
    began = time.perf_counter()
    counted = backend.count_devices(_NUMBERS)
    milliseconds = backend.gather(1000 * (time.perf_counter() - began))
    if counted != settings.total_devices:
        raise RunError(
            f"A sum of ones over {settings.total_devices} devices gave {counted}. Check the "
            "drivers and the network, with NCCL_DEBUG=INFO."
        )
    places = dict.fromkeys(backend.gather(f"{socket.gethostname()} ({world.own_address})"))
    return Finding(
        "collectives",
        "ok",
        f"{counted} device(s) on {listing(places)} summed {4 * _NUMBERS // 2**20} MiB each in "
        f"{max(milliseconds):.0f} ms.",
    )


def writable(check: str, folder: Path, setting: str) -> Finding:
    """Writes a file where `folder` is or would be, and leaves nothing behind."""
    try:
        with tempfile.TemporaryFile(dir=nearest_existing(folder), buffering=0) as file:
            file.write(b"twinstep")
    except OSError as error:
        raise UsageError(
            f"{folder} cannot be written on {socket.gethostname()}: {error.strerror}. "
            f"Set {setting} to another folder."
        ) from None
    return Finding(check, "ok", f"{folder} can be written.")


def shared(folder: Path, setting: str, world: World, backend: Backend) -> None:
    # A folder that cannot be written at all has been reported already.
    if (apart := ranks_apart(folder, world.rank, backend.gather)) and 0 not in apart:
        raise RunError(
            f"Rank(s) {listing(apart)} do not find what rank 0 writes in {folder}. Set {setting} "
            "to a folder that all nodes share."
        )


def wandb_login(settings: TrackerConfig) -> Finding:
    if not settings.wandb:
        return Finding("wandb", "skip", "Add tracker=wandb to check the login.")
    from twinstep.trackers import wandb

    with wandb.session():
        if (mode := wandb.chosen_mode(settings)) != "online":
            return Finding("wandb", "ok", f"The mode is {mode}, which needs no login.")
        if obstacle := wandb.obstacle_to_recording_online(verify=True):
            raise RunError(
                f"A run on {socket.gethostname()} would record offline, because {obstacle}. If "
                "that is meant, set tracker.mode=offline."
            )
    return Finding("wandb", "ok", "The server accepts the login.")


def tensorboard() -> Finding:
    return Finding("tensorboard", "ok", import_extra("tensorboard", "tensorboard").__version__)
