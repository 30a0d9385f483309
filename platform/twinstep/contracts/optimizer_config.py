"""Defines the `optimizer.*` keys of one update, from which each backend builds its optimizer."""

import re
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Literal

from twinstep.contracts.muon_config import MuonConfig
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


_KEYS_READ = {
    "adamw": _ADAM_KEYS,
    "adam_bf16": _ADAM_KEYS,
    "muon": _ADAM_KEYS,
    "sgd": ("momentum", "decay_to"),
}


_SPECIFIC_KEYS = (*_ADAM_KEYS, "momentum", "options")


GROUP_KNOBS = ("lr", "weight_decay")
"""Names the knobs that a group has. They multiply those of its update."""


@dataclass(frozen=True, kw_only=True)
class GroupConfig:
    """Gives some of an update's parameters another optimizer. Unset keys are the update's."""

    parameters: Patterns
    """Selects the group's parameters. No two groups may share one."""
    name: str | None = None
    """Names the group's optimizer."""
    lr: Amount | None = None
    """Sets the group's peak learning rate."""
    weight_decay: Amount | None = None
    """Sets the group's weight decay."""
    decay_to: Literal["zero", "initial"] | None = None
    """Sets what the group's weights decay towards."""
    betas: tuple[Fraction, Fraction] | None = None
    """Sets the decay rates of Adam's two moments."""
    eps: Amount | None = None
    """Sets the constant that Adam adds to the denominator."""
    bias_correction: bool | None = None
    """Makes Adam correct for moments that start at zero."""
    momentum: Fraction | None = None
    """Sets the momentum of `sgd`."""
    options: dict[str, Any] | None = None
    """Passes further arguments to a framework's own optimizer."""

    def __post_init__(self) -> None:
        if not self.parameters:
            raise SettingError("parameters is empty. Name some, as in [head], or remove the group.")
        if self.name == OWN:
            raise SettingError(f"name={OWN} is only for the whole model. Choose another optimizer.")


@dataclass(frozen=True, kw_only=True)
class RuleConfig:
    """Describes how one update turns gradients into new weights."""

    name: str = "adamw"
    """Names the optimizer.

    It is `adamw`, `adam_bf16`, `sgd`, `muon`, or one framework's own, such as `optax.lion` or
    `torch.optim.RMSprop`. `own` is that of a `LightningModule`, and is its default.
    """
    lr: Amount = 1e-3
    """Sets the peak learning rate. The knob `lr` multiplies it."""
    weight_decay: Amount = 0.0
    """Sets the weight decay, which Adam and Muon decouple. The knob of its name multiplies it."""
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
    muon: MuonConfig = field(default_factory=MuonConfig)
    """Holds the settings of `muon`, also where it is a group's optimizer."""
    groups: dict[str, GroupConfig] = field(default_factory=dict)
    """Gives named groups of parameters other optimizers or settings, in the same backward pass."""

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
        changed = [key for key in _SPECIFIC_KEYS if getattr(self, key) != _default(key)]
        _refuse_unread(self.name, changed)
        names = {each.name for each in self.optimizers}
        if self.muon != MuonConfig() and "muon" not in names:
            raise SettingError(f"muon has no effect on {self.name}. Use optimizer=muon.")
        if self.name == "muon" and self.muon.adamw_lr is not None and not self.lr:
            raise SettingError("lr=0 cannot go with muon.adamw_lr. Use schedule.freeze instead.")

    def _check_own(self) -> None:
        for key in (each.name for each in fields(RuleConfig) if each.name not in ("name", "clip")):
            if getattr(self, key) != _default(key):
                raise SettingError(
                    f"{key} has no effect on the model's own optimizer. Change the model's "
                    "setting, or replace its optimizer with optimizer=adamw."
                )

    @property
    def adamw(self) -> "RuleConfig":
        """Returns the rule for the parameters that `muon` leaves to AdamW."""
        return RuleConfig(**{key: getattr(self, key) for key in (*GROUP_KNOBS, *_ADAM_KEYS)})

    @property
    def optimizers(self) -> list["RuleConfig"]:
        """Lists this rule and those of its groups."""
        return [self, *map(self.of_group, self.groups)]

    def of_group(self, group: str) -> "RuleConfig":
        """Returns a group's rule: its own keys, and those of this rule that its optimizer reads."""
        given = {k: v for k, v in vars(self.groups[group]).items() if v is not None}
        del given["parameters"]
        name = given.setdefault("name", self.name)
        shared = [*GROUP_KNOBS, "decay_to", *_KEYS_READ.get(name, ())]
        shared += ["options"] * (name == self.name) + ["muon"] * (name == "muon")
        try:
            rule = RuleConfig(**{key: getattr(self, key) for key in shared} | given)
            _refuse_unread(name, [key for key in given if key != "decay_to"])
        except SettingError as error:
            raise SettingError(f"groups.{group}.{error}") from None
        return rule

    @property
    def slots(self) -> dict[str, int]:
        """Returns the bytes per element of each known state that is shaped like a parameter."""
        moments = {
            "adamw": {"exp_avg": 4, "exp_avg_sq": 4},
            "adam_bf16": {"exp_avg": 2, "exp_avg_sq_code": 2},
            "muon": {"momentum_buffer": 4},
            "sgd": {"momentum_buffer": 4} if self.momentum else {},
        }
        return moments.get(self.name, {}) | ({ANCHOR: 4} if self.decay_to == "initial" else {})

    @property
    def backend(self) -> str | None:
        """Returns the only backend that has this optimizer, if it is a framework's own."""
        if re.fullmatch(r"optax(\.contrib)?\.[a-z]\w*", self.name):
            return "jax"
        return "lightning" if re.fullmatch(r"torch\.optim\.[A-Z]\w*", self.name) else None


def _default(key: str) -> Any:
    declared = RuleConfig.__dataclass_fields__[key]
    return declared.default if declared.default_factory is MISSING else declared.default_factory()


def _refuse_unread(name: str, keys: list[str]) -> None:
    read = _KEYS_READ.get(name, ("options",))
    for key in (each for each in keys if each in _SPECIFIC_KEYS and each not in read):
        if (name, key) == ("muon", "momentum"):
            raise SettingError("momentum is that of sgd. Set optimizer.muon.momentum instead.")
        raise SettingError(f"{key} has no effect on {name}, which reads {read}.")


def group_knob(update: str, group: str | None, knob: str) -> str:
    """Names a group's knob, as in `head_lr`. None stands for the parameters that no group has."""
    return prefixed(update, f"{group}_{knob}" if group else knob)


def prefixed(update: str, name: str) -> str:
    """Names an update's knob or metric: `lr` for the main update, and `critic_lr` for `critic`."""
    return name if update == MAIN else f"{update}_{name}"
