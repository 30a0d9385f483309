"""Defines what goes into a twin and what comes out.

A twin's method maps `(batch, knobs)` to a dictionary. `loss` is minimised and every entry is
logged. An entry is a value per example, one value for the whole batch, a `Ratio` or a `Carry`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from twinstep.errors import UsageError

Outputs = dict[str, Any]
"""Holds what a twin's method returns, by name. `loss` is minimised, and metrics are logged.

An entry is a value per example, one value for the whole batch, a `Ratio` or a `Carry`.
"""
Totals = dict[str, tuple[Any, Any]]
"""Holds a sum and a count for each metric."""
SCALAR = "_scalar/"


class Ratio(NamedTuple):
    """Marks an output as a mean over items, such as tokens, whose number differs by example.

    Both fields have a value per example. They are summed over the global batch before dividing.
    """

    total: Any
    """Holds the sum over each example's items."""
    items: Any
    """Holds the number of each example's items."""


class Carry(NamedTuple):
    """Marks an output that the step's later updates find in their batch, without gradient."""

    value: Any
    """Holds a value per example."""


class Knobs(dict[str, Any]):
    """Holds the step's knobs by name, as scalars on the device."""

    active: tuple[str, ...]
    """Names the updates that this step makes. Unlike the values, it can be tested with `if`."""

    def __init__(self, values: Mapping[str, Any], active: tuple[str, ...] = ("main",)) -> None:
        super().__init__(values)
        self.active = active


def reduce(
    outputs: Outputs, weight: Any, mark_scalars: bool = False
) -> tuple[Totals, dict[str, Any]]:
    """Returns the weighted sums and counts of the metrics, and the values that are carried.

    The arrays may be of any framework. With `mark_scalars`, a metric that is one value for the
    whole batch gets a second entry, whose name starts with `SCALAR`.
    """
    if not isinstance(outputs, Mapping) or "loss" not in outputs:
        raise UsageError("A model must return a dictionary with the key 'loss'.")
    examples = weight.sum()

    def total(name: str, value: Any) -> Any:
        if tuple(getattr(value, "shape", ())) not in ((), tuple(weight.shape)):
            raise UsageError(
                f"The model's output {name!r} has shape {tuple(value.shape)}. It should be one "
                f"value, or one for each example: {tuple(weight.shape)}."
            )
        return (value * weight).sum()

    totals, carried = {}, {}
    for name, value in outputs.items():
        if isinstance(value, Carry):
            carried[name] = value.value
        elif isinstance(value, Ratio):
            totals[name] = total(name, value.total), total(name, value.items)
        else:
            totals[name] = total(name, value), examples
        summed = value.total if isinstance(value, Ratio) else value
        if mark_scalars and name in totals and not getattr(summed, "shape", ()):
            totals[SCALAR + name] = examples, examples
    return totals, carried
