"""Holds how far the twins are apart in each of their parts, and the limits on that."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from twinstep.contracts.step import StepPlan

LIMITS = {
    "loss": 3e-6,
    "gradients": 1e-4,
    "weights": 1e-2,
    "statistics": 1e-4,
    "metrics": 1e-5,
    "evaluation": 1e-5,
}
"""Gives the relative difference that rounding usually stays below, for each part of a twin."""

Key = tuple[str, str]
"""Holds a part in `LIMITS`, and the name of a tensor or a metric in it."""


@dataclass(frozen=True)
class Gap:
    """Holds the difference in one tensor or metric."""

    relative: float
    values: np.ndarray
    """Is torch's value minus Flax's."""


@dataclass(frozen=True)
class Reading:
    """Holds the differences between the twins, for one state and one batch."""

    differences: dict[str, dict[str, float]] = field(default_factory=dict)
    """Holds relative differences by part and name."""
    suspects: dict[Key, Gap] = field(default_factory=dict)
    """Holds the differences that exceed their limit, whether by a fault or by rounding."""
    losses: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Holds Lightning's and JAX's loss for each update."""
    reached: frozenset[str] = frozenset()
    """Names the parameters whose gradient is not zero in both twins."""

    def add(
        self,
        part: str,
        values: tuple[Mapping[str, Any], Mapping[str, Any]],
        differences: Mapping[str, float],
        strict: Mapping[str, float] | None = None,
    ) -> None:
        """Records a part's differences. Suspects are chosen by `strict`, if that is given."""
        self.differences.setdefault(part, {}).update(differences)
        for name, relative in (strict or differences).items():
            if relative > LIMITS[part]:
                one, other = (np.asarray(each.get(name, np.nan), np.float64) for each in values)
                with np.errstate(invalid="ignore"):
                    gap = one - other if one.shape == other.shape else np.array(np.nan)
                self.suspects[part, name] = Gap(relative, gap)


@dataclass(frozen=True)
class Measured:
    """Holds what is reported about one step."""

    plan: StepPlan
    losses: dict[str, tuple[float, float]]
    """Holds Lightning's and JAX's loss for each update."""
    differences: dict[str, dict[str, float]]
    """Holds relative differences by name, for each part in `LIMITS`."""

    def worst(self, kind: str) -> float:
        return max(self.differences[kind].values(), default=0.0)
