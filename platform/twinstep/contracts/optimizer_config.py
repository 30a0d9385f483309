"""Defines the `optimizer.*` keys of one update, from which each backend builds its optimizer."""

import re
from dataclasses import dataclass, field, fields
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
"""Holds the name of a step's first update."""


OWN = "own"
"""Names the optimizer that a `LightningModule` configures itself."""


ANCHOR = "anchor"
"""Names the optimizer's slot for the value that a weight decays towards."""


_ADAM_KEYS = ("betas", "eps", "bias_correction", "decay_to")


_KEYS_READ = {"adamw": _ADAM_KEYS, "adam_bf16": _ADAM_KEYS, "sgd": ("momentum", "decay_to")}


@dataclass(frozen=True, kw_only=True)
class RuleConfig:
    """Describes how one update turns gradients into new weights."""

    name: str = "adamw"
    """Names the optimizer.

    It is `adamw`, `adam_bf16`, `sgd`, or one framework's own, such as `optax.lion` or
    `torch.optim.RMSprop`. `own` is that of a `LightningModule`, and is its default.
    """
    lr: Amount = 1e-3
    """Sets the peak learning rate. The knob `lr` multiplies it."""
    weight_decay: Amount = 0.0
    """Sets the weight decay, which Adam decouples. The knob `weight_decay` multiplies it."""
    decay_to: Literal["zero", "initial"] = "zero"
    """Sets what weights decay towards. `initial` keeps a copy of those that the run began with."""
    clip: Amount | None = None
    """Limits the global gradient norm. The knob `clip` multiplies it."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    """Sets the decay rates of the two moments of `adamw` and `adam_bf16`."""
    eps: Amount = 1e-8
    """Sets the constant that `adamw` and `adam_bf16` add to the denominator."""
    bias_correction: bool = True
    """Makes `adamw` and `adam_bf16` correct for moments that start at zero."""
    momentum: Fraction = 0.0
    """Sets the momentum of `sgd`."""
    options: dict[str, Any] = field(default_factory=dict)
    """Passes further arguments to a framework's own optimizer."""
    no_decay: Patterns = ()
    """Selects the parameters that have no weight decay."""
    decay_min_axes: Count = 0
    """Exempts parameters with fewer axes than this from weight decay. 2 spares biases and norms."""
    lr_scales: dict[str, Amount] = field(default_factory=dict)
    """Maps patterns to multipliers of the learning rate. The last match counts."""

    def __post_init__(self) -> None:
        if self.name == OWN:
            self._check_own()
        elif self.name not in _KEYS_READ and not self.backend:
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

    def _check_own(self) -> None:
        for key in (each.name for each in fields(RuleConfig) if each.name not in ("name", "clip")):
            if getattr(self, key) != getattr(RuleConfig, key, {}):
                raise SettingError(
                    f"{key} has no effect on the model's own optimizer. Change the model's "
                    "setting, or replace its optimizer with optimizer=adamw."
                )

    @property
    def slots(self) -> dict[str, int]:
        """Returns the bytes per element of each known state that is shaped like a parameter."""
        moments = {
            "adamw": {"exp_avg": 4, "exp_avg_sq": 4},
            "adam_bf16": {"exp_avg": 2, "exp_avg_sq_code": 2},
            "sgd": {"momentum_buffer": 4} if self.momentum else {},
        }
        return moments.get(self.name, {}) | ({ANCHOR: 4} if self.decay_to == "initial" else {})

    @property
    def backend(self) -> str | None:
        """Returns the only backend that has this optimizer, if it is a framework's own."""
        if re.fullmatch(r"optax(\.contrib)?\.[a-z]\w*", self.name):
            return "jax"
        return "lightning" if re.fullmatch(r"torch\.optim\.[A-Z]\w*", self.name) else None


def prefixed(update: str, name: str) -> str:
    """Names an update's knob or metric: `lr` for the main update, and `critic_lr` for `critic`."""
    return name if update == MAIN else f"{update}_{name}"
