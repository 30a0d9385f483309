"""Knows how much memory accelerators have, and how much of it a run can use."""

import re
from dataclasses import dataclass

from twinstep.errors import UsageError

_GIB = {
    "t4": 15,
    "v100-16gb": 16,
    "v100-32gb": 32,
    "l4": 22,
    "a10g": 22,
    "rtx3090": 24,
    "rtx4090": 24,
    "l40s": 45,
    "a100-40gb": 40,
    "a100-80gb": 80,
    "h100": 79,
    "h200": 139,
}
_ALIASES = {"v100": "v100-16gb", "a100": "a100-40gb", "h100-80gb": "h100"}
_USABLE = {"jax": 0.75, "lightning": 0.9}
"""JAX takes three quarters of a GPU and no more. torch needs some room for its context and gaps."""


@dataclass(frozen=True)
class Card:
    name: str
    memory: int

    def usable(self, backend: str) -> int:
        return int(self.memory * _USABLE[backend])


def find_card(text: str) -> Card:
    """Takes a card's name, or a size such as `48GB`, where a GB is 2³⁰ bytes as on a card's box."""
    if (size := re.fullmatch(r"(\d+(?:\.\d+)?) ?gi?b?", text.lower())) and float(size[1]):
        return Card(f"a card of {size[1]} GB", int(float(size[1]) * 2**30))
    known = {_bare(name): name for name in _GIB} | {_bare(k): v for k, v in _ALIASES.items()}
    if not (name := known.get(_bare(text))):
        raise UsageError(
            f"--device {text} is not known. Give its memory, as in --device 48GB, or one of: "
            f"{', '.join(_GIB)}."
        )
    return Card(name.upper(), _GIB[name] * 2**30)


def _bare(name: str) -> str:
    return re.sub(r"nvidia|[\W_]", "", name.lower())
