"""The targets, and the figures that are held against them."""

import math
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np
from scipy.stats.mstats import trimmed_mean_ci

TARGETS = {
    "peer/*/lightning": 0.97,
    "peer/lightning/jax": 0.70,
    "peer/transformers/jax": 0.80,
    "step/*": 1.02,
    "best/*": 0.75,
    "overhead/*": 0.15,
    "fsdp/*": 1.05,
    "memory/*": 1.10,
    "save_pause/*": 0.05,
    "loader*": 0.67,
    "busy/*": 5,
    "compile/depth": 1.5,
    "start/lightning": 1.5,
    "warm_start/jax": 0.50,
    "prepare": 0.60,
    "variants/*": 0.50,
}


@dataclass(frozen=True)
class Figure:
    key: str
    ratio: float
    remark: str
    half_width: float = math.nan
    """Is half the length of the ratio's 99% confidence interval."""

    @classmethod
    def paired(cls, key, ours, theirs, unit, scale):
        """Averages the pairs' own ratios, so that drift cancels.

        Stalls are left out with the outer 40% of ten or more. Fewer have none to spare.
        """
        cut = 0.2 if len(ours) >= 10 else 1e-9  # SciPy fails on a cut of exactly 0.
        low, high = trimmed_mean_ci(np.divide(ours, theirs), (cut, cut), alpha=0.01)
        sizes = f"{scale * np.median(ours):.4g} ÷ {scale * np.median(theirs):.4g} {unit}"
        return cls(key, (low + high) / 2, f"{sizes}, {len(ours)} pairs", (high - low) / 2)

    @property
    def target(self):
        return next((most for keys, most in TARGETS.items() if fnmatchcase(self.key, keys)), None)

    @property
    def is_decided(self):
        """Says whether the interval is narrower than the distance to the target."""
        return self.target is None or 2 * self.half_width < abs(self.ratio - self.target)

    @property
    def verdict(self):
        if self.target is None:
            return ""
        if self.ratio + self.half_width <= self.target:
            return "met"
        return "missed" if self.ratio - self.half_width > self.target else "undecided"

    def __str__(self):
        spread = "" if math.isnan(self.half_width) else f"± {self.half_width:.3f}"
        target = "" if self.target is None else f"≤ {self.target:.2f}"
        return (
            f"{self.key:30} {self.ratio:6.3f} {spread:8} {target:7} {self.verdict:9} {self.remark}"
        )
