"""How a knob moves."""

import math
from dataclasses import dataclass
from typing import Literal

from twinstep.config.types import SettingError
from twinstep.schedule.lengths import Length


@dataclass(frozen=True, kw_only=True)
class Curve:
    shape: Literal["linear", "constant", "cosine", "exponential", "staircase"] = "linear"
    """The way from `from` to `to`."""
    from_: float | None = None
    """The first value. By default, wherever the knob stands."""
    to: float | None = None
    """The value reached after `over`, and then held."""
    over: Length | None = None
    """By default the phase. A longer curve spans phases, and `rest` is the rest of the run."""
    factor: float | None = None
    """For `staircase`: what each stair multiplies by."""
    every: Length | None = None
    """For `staircase`: the width of a stair."""

    def __post_init__(self) -> None:
        needed = ("factor", "every") if self.shape == "staircase" else ("to",)
        allowed = needed if self.shape == "constant" else (*needed, "from_", "over")
        for name in ("from_", "to", "over", "factor", "every"):
            key, given = name.removesuffix("_"), getattr(self, name) is not None
            if name in needed and not given:
                raise SettingError(f"{key} is needed for a {self.shape} curve.")
            if given and name not in allowed:
                raise SettingError(f"{key} has no effect on a {self.shape} curve.")


@dataclass(frozen=True)
class Segment:
    """A curve placed on the run's steps."""

    curve: Curve
    start: int
    first: float
    span: int
    stair: int

    def at(self, step: int) -> float:
        curve, elapsed = self.curve, min(step - self.start, self.span)
        if curve.factor is not None:
            return self.first * curve.factor ** (elapsed // self.stair)
        assert curve.to is not None
        if curve.shape == "constant" or elapsed == self.span:
            return curve.to
        progress = elapsed / self.span
        if curve.shape == "exponential":
            return self.first * math.pow(curve.to / self.first, progress)
        if curve.shape == "cosine":
            progress = (1 - math.cos(math.pi * progress)) / 2
        return self.first + (curve.to - self.first) * progress
