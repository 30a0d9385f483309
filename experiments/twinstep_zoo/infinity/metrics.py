"""Token-wise values as means overall and for each scale. For arrays of either framework."""

from collections.abc import Mapping
from typing import Any

from twinstep import Outputs, Ratio
from twinstep_zoo.infinity.scales import Scales


def by_scale(values: Mapping[str, Any], scales: Scales) -> Outputs:
    """Each value is (batch, token). Tokens count equally, also where buckets differ in length."""
    parts = {"": slice(None)} | {f"_{n:02}": span for n, span in enumerate(scales.spans, 1)}
    return {
        name + suffix: Ratio(each[:, span].sum(1), each[:, span].shape[1])
        for name, each in values.items()
        for suffix, span in parts.items()
    }


def with_tail(metrics: Mapping[str, float]) -> dict[str, float]:
    """Adds the last scale's values under names that do not depend on how many there are."""
    numbered = sorted(name for name in metrics if name[-2:].isdecimal())
    return {**metrics, **{f"{name[:-3]}_tail": metrics[name] for name in numbered}}
