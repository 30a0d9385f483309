"""Describes a process's place among the ranks of an attempt."""

import socket
from dataclasses import dataclass

from twinstep.contracts.backend_config import BackendConfig
from twinstep.errors import UsageError

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    address: str = LOOPBACK
    port: int = 0
    launcher: str = "twinstep"
    """Names what started the ranks: `twinstep`, `torchrun` or `srun`."""

    @property
    def nodes(self) -> int:
        return self.size // self.local_size


def check_devices(settings: BackendConfig, found: int, kind: str) -> None:
    if found < settings.devices:
        raise UsageError(
            f"backend.devices={settings.devices} asks for more than the {found} {kind}(s) that "
            f"{settings.name} sees on {socket.gethostname()}. Use fewer, or "
            "backend.accelerator=cpu."
        )
