"""Averages per-token values overall and for each scale, on arrays of either framework."""

from collections.abc import Mapping
from typing import Any

from twinstep import Outputs, Ratio
from twinstep_zoo.infinity.scales import Scales


def by_scale(values: Mapping[str, Any], scales: Scales) -> Outputs:
    """Returns the mean of each (batch, token) value over all tokens and over each scale's tokens.

    Every token counts equally, even where buckets differ in length.
    """
    parts = {"": slice(None)} | {f"_{n:02}": span for n, span in enumerate(scales.spans, 1)}
    return {
        name + suffix: Ratio(each[:, span].sum(1), each[:, span].shape[1])
        for name, each in values.items()
        for suffix, span in parts.items()
    }


def with_tail(metrics: Mapping[str, float]) -> dict[str, float]:
    """Copies the last scale's metrics to `*_tail`, a name that is the same for any scale count."""
    numbered = sorted(name for name in metrics if name[-2:].isdecimal())
    return {**metrics, **{f"{name[:-3]}_tail": metrics[name] for name in numbered}}
