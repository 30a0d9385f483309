"""The `optimizer.*` keys of one update, from which each backend builds its own optimizer."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from twinstep.contracts.settings import (
    Amount,
    Count,
    Fraction,
    Patterns,
    SettingError,
)
from twinstep.errors import suggest

MAIN = "main"
"""The name of a step's first update."""


ANCHOR = "anchor"
"""The optimizer's slot for what a weight decays towards."""


_ADAM_KEYS = ("betas", "eps", "bias_correction", "decay_to")


_KEYS_READ = {"adamw": _ADAM_KEYS, "adam_bf16": _ADAM_KEYS, "sgd": ("momentum", "decay_to")}


@dataclass(frozen=True, kw_only=True)
class RuleConfig:
    """How one update turns gradients into new weights."""

    name: str = "adamw"
    """`adamw`, `adam_bf16`, `sgd`, or one framework's own: `optax.lion`, `torch.optim.RMSprop`."""
    lr: Amount = 1e-3
    """The peak rate. The knob `lr` multiplies it."""
    weight_decay: Amount = 0.0
    """Decoupled under Adam. The knob `weight_decay` multiplies it."""
    decay_to: Literal["zero", "initial"] = "zero"
    """What weights decay towards. `initial` keeps a copy of those that the run began with."""
    clip: Amount | None = None
    """The limit of the global gradient norm. The knob `clip` multiplies it."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    """For `adamw` and `adam_bf16`."""
    eps: Amount = 1e-8
    """For `adamw` and `adam_bf16`."""
    bias_correction: bool = True
    """For `adamw` and `adam_bf16`: allow for moments that start at zero."""
    momentum: Fraction = 0.0
    """For `sgd`."""
    options: dict[str, Any] = field(default_factory=dict)
    """Further arguments for a framework's own optimizer."""
    no_decay: Patterns = ()
    """Parameters without weight decay."""
    decay_min_axes: Count = 0
    """Parameters with fewer axes have no weight decay; 2 spares biases and norms."""
    lr_scales: dict[str, Amount] = field(default_factory=dict)
    """Multipliers of the rate, by pattern. The last match counts."""

    def __post_init__(self) -> None:
        if self.name not in _KEYS_READ and not self.backend:
            hint = suggest(self.name, [*_KEYS_READ, "optax.NAME", "torch.optim.NAME"])
            raise SettingError(f"name={self.name} is not known. {hint}")
        if self.clip == 0:
            raise SettingError("clip=0 would erase every gradient. Use null for no clipping.")
        if 1 in self.betas:
            raise SettingError(f"betas={list(self.betas)} would never learn. Keep both below 1.")
        used = _KEYS_READ.get(self.name, ("options",))
        for key in (*_ADAM_KEYS, "momentum", "options"):
            if key not in used and getattr(self, key) != getattr(RuleConfig, key, {}):
                raise SettingError(f"{key} has no effect on {self.name}, which reads {used}.")

    @property
    def slots(self) -> dict[str, int]:
        """The state that is shaped like a parameter, in bytes an element, as far as it is known."""
        moments = {
            "adamw": {"exp_avg": 4, "exp_avg_sq": 4},
            "adam_bf16": {"exp_avg": 2, "exp_avg_sq_code": 2},
            "sgd": {"momentum_buffer": 4} if self.momentum else {},
        }
        return moments.get(self.name, {}) | ({ANCHOR: 4} if self.decay_to == "initial" else {})

    @property
    def backend(self) -> str | None:
        """The only backend that has this optimizer, if it is a framework's own."""
        if re.fullmatch(r"optax(\.contrib)?\.[a-z]\w*", self.name):
            return "jax"
        return "lightning" if re.fullmatch(r"torch\.optim\.[A-Z]\w*", self.name) else None


def prefixed(update: str, name: str) -> str:
    """The name of an update's knob or metric: `lr` for the main one, `critic_lr` for another."""
    return name if update == MAIN else f"{update}_{name}"
