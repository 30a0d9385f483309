"""Runs the checks on one rank, and ends the rank if they hang."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import astuple
from pathlib import Path

from twinstep.config.validation import is_url
from twinstep.contracts.backend import Backend
from twinstep.contracts.ranks import World
from twinstep.contracts.signals import Signals
from twinstep.doctor import checks
from twinstep.doctor.findings import Finding, Setup, noting_failure
from twinstep.host.cache import cache_folder
from twinstep.launch.connection import connect_rank, meet_ranks
from twinstep.launch.process import exit_now
from twinstep.launch.rendezvous import patience
from twinstep.runs.storage import check_writable

_NETWORK = (
    "NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME choose another network, and NCCL_DEBUG=INFO says "
    "what NCCL tries."
)
_SECONDS_TO_START = 60
"""Allows for importing a framework, on top of the time that ranks wait for each other."""


def examine(
    setup: Setup, world: World, signals: Signals, report: Callable[[list[Finding]], None]
) -> tuple[list[Finding], bool]:
    """Returns the findings, and whether they are those of all ranks or only of this one.

    If the rank hangs or is told to stop, `report` gets the findings so far, and the process ends.
    """
    findings = _alone(setup)
    with noting_failure("rendezvous", findings):
        world = meet_ranks(setup.backend, world)
        with (
            _unless_stuck(findings, signals, report),
            noting_failure("devices", findings, _NETWORK),
        ):
            backend = connect_rank(setup.backend, world)
            with noting_failure("collectives", findings, _NETWORK):
                _together(setup, world, backend, findings)
                if world.rank == 0:
                    findings += _trackers(setup)
                gathered = backend.gather([astuple(each) for each in findings])
                return [Finding(*each) for rank in gathered for each in rank], True
    return findings + (_trackers(setup) if world.rank == 0 else []), False


def _alone(setup: Setup) -> list[Finding]:
    findings: list[Finding] = []
    with noting_failure("versions", findings):
        findings.append(checks.versions())
    with noting_failure("run.root", findings):
        findings.append(checks.writable("run.root", Path(setup.run.root), "run.root"))
    if location := setup.checkpoint.dir:
        with noting_failure("checkpoint.dir", findings):
            check_writable(location)
            findings.append(Finding("checkpoint.dir", "ok", f"{location} can be written."))
    with noting_failure("cache", findings):
        findings.append(checks.writable("cache", cache_folder(), "XDG_CACHE_HOME"))
    return findings


def _together(setup: Setup, world: World, backend: Backend, findings: list[Finding]) -> None:
    findings.append(checks.devices(setup.backend, backend))
    findings.append(checks.collectives(setup.backend, world, backend))
    findings += [Finding("compile cache", "warn", notice) for notice in backend.notices]
    with noting_failure("versions", findings):
        checks.same_versions(backend)
    for key, location in (("run.root", setup.run.root), ("checkpoint.dir", setup.checkpoint.dir)):
        if location and not is_url(location):
            with noting_failure(key, findings):
                checks.shared(Path(location), key, world, backend)


def _trackers(setup: Setup) -> list[Finding]:
    findings: list[Finding] = []
    with noting_failure("wandb", findings):
        findings.append(checks.wandb_login(setup.tracker))
    if setup.tracker.tensorboard:
        with noting_failure("tensorboard", findings):
            findings.append(checks.tensorboard())
    return findings


@contextlib.contextmanager
def _unless_stuck(
    findings: list[Finding], signals: Signals, report: Callable[[list[Finding]], None]
) -> Iterator[None]:
    limit, began, done = patience() + _SECONDS_TO_START, time.monotonic(), threading.Event()

    def watch() -> None:
        while not done.wait(0.2):
            if signals.received:
                exit_now(128 + signals.received[0])
            if time.monotonic() - began > limit:
                text = f"{socket.gethostname()} waited {limit:g} seconds for the others. {_NETWORK}"
                report([*findings, Finding("collectives", "FAIL", text)])
                exit_now(1)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
