"""Computes a knob's value along a curve."""

import math
from dataclasses import dataclass

from twinstep.config.curves import Curve


@dataclass(frozen=True)
class Segment:
    """Places a curve on the run's steps."""

    curve: Curve
    start: int
    first: float
    span: float
    stair: float
    lead: float = 0
    """Says how far before the step `start` the curve begins, if it begins between two steps."""

    def at(self, step: float) -> float:
        held = self.span * (self.curve.hold or 0)
        elapsed = step - self.start + self.lead - held
        value = self.first if held and elapsed < 0 else self._after(elapsed, self.span - held)
        return value + (self.curve.plus or 0)

    def _after(self, elapsed: float, span: float) -> float:
        curve = self.curve
        if curve.factor is not None:
            return self.first * curve.factor ** int(min(elapsed, span) // self.stair)
        assert curve.to is not None
        if curve.shape == "constant" or elapsed >= span:
            return curve.to
        progress = elapsed / span
        if curve.shape == "exponential":
            return self.first * math.pow(curve.to / self.first, progress)
        if curve.shape == "cosine":
            progress = (1 - math.cos(math.pi * progress)) / 2
        return self.first + (curve.to - self.first) * progress
