"""Defines the config keys of a knob's curve."""

from dataclasses import dataclass
from typing import Literal

from twinstep.config.lengths import Length
from twinstep.contracts.settings import Fraction, SettingError


@dataclass(frozen=True, kw_only=True)
class Curve:
    shape: Literal["linear", "constant", "cosine", "exponential", "staircase"] = "linear"
    """Sets how the value moves from `from` to `to`."""
    from_: float | None = None
    """Sets the first value. By default it is the knob's current value."""
    to: float | None = None
    """Sets the value that is reached after `over`, and then held."""
    over: Length | None = None
    """Sets the length of the curve, which by default is that of the phase.

    A longer curve spans phases, and `rest` is the rest of the run.
    """
    factor: float | None = None
    """Sets what each stair of a `staircase` multiplies the value by."""
    every: Length | None = None
    """Sets the length of each stair of a `staircase`."""
    stretch: int | None = None
    """Adds steps to `over`. With -1, the curve arrives on its last step and not just after it."""
    hold: Fraction | None = None
    """Sets the share of `over` for which the first value is held, before the curve moves."""
    plus: float | None = None
    """Adds a constant to the whole curve, such as a floor under an exponential."""

    def __post_init__(self) -> None:
        needed = ("factor", "every") if self.shape == "staircase" else ("to",)
        moving = ("from_", "over", "stretch", "hold", "plus")
        allowed = needed if self.shape == "constant" else (*needed, *moving)
        for name in ("to", "factor", "every", *moving):
            key, given = name.removesuffix("_"), getattr(self, name) is not None
            if name in needed and not given:
                raise SettingError(f"{key} is needed for a {self.shape} curve.")
            if given and name not in allowed:
                raise SettingError(f"{key} has no effect on a {self.shape} curve.")
