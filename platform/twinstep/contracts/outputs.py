"""What goes into a twin and what comes out.

A twin's method maps `(batch, knobs)` to a dictionary. `loss` is minimised and every entry is
logged. An entry is a value per example, one value for the whole batch, a `Ratio` or a `Carry`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from twinstep.errors import UsageError

Outputs = dict[str, Any]
Totals = dict[str, tuple[Any, Any]]
"""A sum and a count for each metric."""


class Ratio(NamedTuple):
    """A mean over items, such as tokens, of which examples have unequal numbers.

    Both fields have a value per example. They are summed over the global batch before dividing.
    """

    total: Any
    items: Any


class Carry(NamedTuple):
    """A value per example that the step's later updates find in their batch, without gradient."""

    value: Any


class Knobs(dict[str, Any]):
    """The step's knobs, as scalars on the device."""

    active: tuple[str, ...]
    """The updates that this step makes. Unlike the values, it can be tested with `if`."""

    def __init__(self, values: Mapping[str, Any], active: tuple[str, ...] = ("main",)) -> None:
        super().__init__(values)
        self.active = active


def reduce(outputs: Outputs, weight: Any) -> tuple[Totals, dict[str, Any]]:
    """Weighted sums and counts of the metrics, and what is carried. For arrays of any framework."""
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
    return totals, carried
