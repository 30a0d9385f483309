"""Calls the roll of the ranks that srun or torchrun started, before any framework connects them.

The frameworks wait in silence for a rank that never comes, and take each rank's address from its
host name, which often resolves to loopback. Here every rank sends rank 0 one line of JSON, and gets
back either the address at which the others can reach it, or the reason why they have not all met.
"""

import contextlib
import ipaddress
import json
import os
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from twinstep import terminal
from twinstep.config.validation import from_dict
from twinstep.contracts.ranks import LOOPBACK, World
from twinstep.contracts.settings import Amount
from twinstep.errors import RunError, listing
from twinstep.host.gpus import gpu_view

_PATIENCE = "TWINSTEP_RENDEZVOUS_SECONDS"
_QUIET_SECONDS, _SECONDS_TO_SPEAK, _SECONDS_BETWEEN_TRIES = 30.0, 5.0, 0.2
_LONGEST_LINE = 2**16


@dataclass(frozen=True)
class _Member:
    view: str
    """Holds the rank's host name and the GPUs that it sees."""
    address: str
    reached: str
    """Holds the address at which it reached rank 0."""


def patience() -> float:
    """Returns how many seconds the ranks wait for each other."""
    seconds: Any = Amount
    return float(from_dict(seconds, os.environ.get(_PATIENCE, 300), _PATIENCE))


def roll_call(world: World) -> World:
    """Waits for all ranks, and returns this one's place with what they learnt of each other."""
    if world.size == 1 or world.launcher == "twinstep":
        return world
    view = f"{socket.gethostname()} {gpu_view()}"
    answer = _call(world, view) if world.rank == 0 else _answer(world, view)
    if "error" in answer:
        raise RunError(answer["error"])
    return replace(world, own_address=answer["address"], gpu_peers=tuple(answer["gpu_peers"]))


def _call(world: World, view: str) -> dict[str, Any]:
    """Collects every rank's line on rank 0, answers them all, and returns its own answer."""
    members, lines = {0: _Member(view, LOOPBACK, LOOPBACK)}, {}

    def absence() -> str:
        absent = listing(rank for rank in range(world.size) if rank not in members)
        return (
            f"Rank(s) {absent} of {world.size} have not reached rank 0 on {socket.gethostname()} "
            f"at {world.address}:{world.own_port}"
        )

    with contextlib.ExitStack() as stack:
        # The port is closed before anyone is answered, because the framework listens there next.
        with _listening(world) as server:
            for _ in _tries(absence):
                with contextlib.suppress(OSError, ValueError):  # nobody yet, or not one of ours
                    line = stack.enter_context(server.accept()[0])
                    match _receive(line, _SECONDS_TO_SPEAK):
                        case [int(rank), world.size, str(seen)] if 0 < rank < world.size:
                            ends = line.getpeername(), line.getsockname()
                            members[rank] = _Member(seen, *(_plain(end[0]) for end in ends))
                            lines[rank] = line
                if len(members) == world.size:
                    break
        failure = {"error": f"{absence()} in {patience():g} seconds. {_advice(world)}"}
        answers = _answers(members) if len(members) == world.size else {}
        for rank, line in lines.items():
            with contextlib.suppress(OSError):
                _send(line, answers.get(rank, failure))
    return answers.get(0, failure)


def _answers(members: dict[int, _Member]) -> dict[int, dict[str, Any]]:
    # Ranks beside rank 0 may have come over loopback. They take the address that others reached.
    outside = next((m.reached for m in members.values() if not _is_loopback(m.reached)), LOOPBACK)
    peers: dict[tuple[str, str], list[int]] = {}
    for rank, member in sorted(members.items()):
        address = outside if _is_loopback(member.address) else member.address
        peers.setdefault((address, member.view), []).append(rank)
    return {
        rank: {"address": address, "gpu_peers": ranks}
        for (address, _), ranks in peers.items()
        for rank in ranks
    }


def _answer(world: World, view: str) -> dict[str, Any]:
    """Sends this rank's line as soon as rank 0 listens, and returns the answer."""
    cause: Exception | None = None

    def absence() -> str:
        return (
            f"Rank {world.rank} on {socket.gethostname()} has not reached rank 0 at "
            f"{world.address}:{world.own_port} ({cause})"
        )

    for _ in _tries(absence):
        try:
            with socket.create_connection(
                (world.address, world.own_port), _SECONDS_TO_SPEAK
            ) as line:
                _send(line, [world.rank, world.size, view])
                if isinstance(answer := _receive(line, patience() + _SECONDS_TO_SPEAK), dict):
                    return answer
        except (OSError, ValueError) as error:
            cause = error
        time.sleep(_SECONDS_BETWEEN_TRIES)
    return {"error": f"{absence()} in {patience():g} seconds. {_advice(world)}"}


def _tries(absence: Callable[[], str]) -> Iterator[None]:
    """Yields until the patience is spent, and says once on the way what is awaited."""
    began, limit, quiet = time.monotonic(), patience(), True
    yield
    while (waited := time.monotonic() - began) < limit:
        if quiet and waited > _QUIET_SECONDS:
            terminal.warn(f"{absence()}. Waiting for up to {limit:g} seconds.")
            quiet = False
        yield


def _advice(world: World) -> str:
    setting = "TWINSTEP_ADDRESS" if world.launcher == "srun" else "MASTER_ADDR (--master-addr)"
    advice = ["See whether a rank failed as it started."]
    if world.nodes > 1:
        with contextlib.suppress(OSError):
            if world.rank and _is_loopback(found := socket.gethostbyname(world.address)):
                advice.append(f"Here {world.address} resolves to loopback ({found}).")
        advice.append(
            f"Set {setting} to an address of rank 0's node that every node reaches, and let "
            "connections between the nodes through their firewalls."
        )
    if world.launcher == "torchrun":
        advice.append("If no launcher set RANK and WORLD_SIZE, unset them.")
    return " ".join([*advice, f"{_PATIENCE} sets how long to wait."])


def _listening(world: World) -> socket.socket:
    both = world.nodes > 1 and socket.has_dualstack_ipv6()
    try:
        server = socket.create_server(
            ("" if world.nodes > 1 else LOOPBACK, world.own_port),
            family=socket.AF_INET6 if both else socket.AF_INET,
            backlog=world.size,
            dualstack_ipv6=both,
        )
    except OSError as error:
        way_out = "Start it again" if world.launcher == "srun" else "Choose another MASTER_PORT"
        raise RunError(
            f"Rank 0 cannot listen at port {world.own_port} on {socket.gethostname()}: "
            f"{os.strerror(error.errno or 0)}. {way_out}."
        ) from None
    server.settimeout(_SECONDS_BETWEEN_TRIES)
    return server


def _send(line: socket.socket, value: Any) -> None:
    line.sendall(json.dumps(value).encode() + b"\n")


def _receive(line: socket.socket, seconds: float) -> Any:
    line.settimeout(seconds)
    with line.makefile("rb") as stream:
        if not (text := stream.readline(_LONGEST_LINE)):
            raise ConnectionError("the connection was closed")
    return json.loads(text)


def _plain(address: str) -> str:
    """Returns an IPv4 address without the prefix that an IPv6 socket gives it."""
    return address.removeprefix("::ffff:")


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
