"""Describes a process's place among the ranks of an attempt, and which devices are its own."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass

from twinstep.contracts.backend_config import BackendConfig
from twinstep.errors import UsageError, install_command

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    address: str = LOOPBACK
    """Holds the name or address of rank 0's machine."""
    port: int = 0
    launcher: str = "twinstep"
    """Names what started the ranks: `twinstep`, `torchrun` or `srun`."""
    own_address: str = LOOPBACK
    """Holds the address at which the other ranks reach this one."""
    gpu_peers: Sequence[int] = ()
    """Lists the ranks that see the same GPUs as this one. By default all on its node do."""
    spare_port: int = 0
    """Holds the port that the backend has chosen under torchrun, whose store occupies `port`."""

    @property
    def nodes(self) -> int:
        return self.size // self.local_size

    @property
    def own_port(self) -> int:
        """Returns the port at which rank 0 may listen."""
        return self.spare_port or self.port

    def own_gpus(self, count: int, visible: int) -> list[int]:
        """Returns the numbers of this rank's `count` GPUs, among the `visible` ones."""
        turn = self.gpu_peers.index(self.rank) if self.gpu_peers else self.local_rank
        # Under `srun --gpus-per-task` a rank sees only its own GPUs, and they count from 0.
        first = 0 if visible == count else turn * count
        return list(range(first, first + count))

    def gpus_on_node(self, visible: int) -> int:
        """Returns how many GPUs the node's ranks have between them, if this one sees `visible`."""
        return visible * self.local_size // (len(self.gpu_peers) or self.local_size)


def check_devices(settings: BackendConfig, found: int, kind: str, cause: str = "") -> None:
    """Raises `UsageError` if a node has fewer devices of a kind than the settings ask for."""
    if found >= settings.devices:
        return
    way_out = "Use fewer, or" if found else f"{install_advice(settings.name, kind)} Or use"
    because = f" ({cause})" if cause else ""
    raise UsageError(
        f"backend.devices={settings.devices} asks for more than the {found} {kind.upper()}(s) that "
        f"{settings.name} sees on {socket.gethostname()}{because}. "
        f"{way_out} backend.accelerator=cpu."
    )


def install_advice(backend: str, kind: str) -> str:
    """Says how to make a backend see a `gpu` or a `tpu`."""
    if kind == "tpu":
        return f"Run: {install_command('tpu')}."
    command = install_command("cuda")
    if backend == "lightning":
        # pip takes a CPU build of torch to meet the requirement, and would keep it.
        command = f"pip uninstall torch && {install_command('cuda', 'torch')}"
    return (
        "If nvidia-smi lists a GPU there and CUDA_VISIBLE_DEVICES does not hide it, install the "
        f"CUDA build. Run: {command}."
    )
