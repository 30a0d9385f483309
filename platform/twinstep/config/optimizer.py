"""Defines the `optimizer.*` keys that go beyond one update's rule."""

from dataclasses import dataclass, field

from twinstep.contracts.optimizer_config import MAIN, RuleConfig, group_knob
from twinstep.contracts.settings import Fraction, Patterns, SettingError


@dataclass(frozen=True, kw_only=True)
class UpdateConfig(RuleConfig):
    parameters: Patterns
    """Selects the parameters that this update trains. The main update has all the others."""
    method: str
    """Names the model's method that computes this update's loss."""


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(RuleConfig):
    ema: Fraction | None = None
    """Sets the decay of the weights' moving average. With null, no average is kept."""
    updates: dict[str, UpdateConfig] = field(default_factory=dict)
    """Adds updates, made in order after the main one. Each has the optimizer's keys but `ema`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if MAIN in self.updates:
            raise SettingError(f"updates.{MAIN} takes the first update's name. Choose another.")
        rates = {group_knob(update, None, "lr") for update in self.rules}
        for update, rule in self.rules.items():
            for group in rule.groups:
                key = f"groups.{group}" if update == MAIN else f"updates.{update}.groups.{group}"
                if (knob := group_knob(update, group, "lr")) in rates:
                    raise SettingError(f"{key} would share the knob {knob}. Choose another name.")
                rates.add(knob)

    @property
    def rules(self) -> dict[str, RuleConfig]:
        return {MAIN: self, **self.updates}

    @property
    def all_rules(self) -> list[RuleConfig]:
        """Lists the rules of all updates and of their groups."""
        return [each for rule in self.rules.values() for each in rule.optimizers]
