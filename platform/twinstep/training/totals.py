"""Handles the sums and counts that a step returns. `xp` is `jax.numpy` or `torch`."""

from typing import Any

from twinstep.contracts.data import Batch
from twinstep.contracts.outputs import Totals

FLAGS = ("_stop", "_save")
"""Names the columns through which ranks agree. They are summed with the metrics, at no cost."""


def count_flags(batch: Batch) -> Totals:
    """Counts the stop and save flags, the examples, and the examples that a dataset had to skip."""
    columns = {"_examples": "weight", "_damaged": "damaged", **{name: name for name in FLAGS}}
    sums = {name: (1.0 * batch[each]).sum() for name, each in columns.items() if each in batch}
    return {name: (total, total) for name, total in sums.items()}


def pack(xp: Any, totals: Totals) -> Any:
    """Stacks the totals by sorted name in one vector, which takes one transfer or collective."""
    return xp.stack([value for name in sorted(totals) for value in totals[name]])


def unpack(names: list[str], values: Any) -> Totals:
    return {name: (values[2 * n], values[2 * n + 1]) for n, name in enumerate(sorted(names))}


NO_GRADIENT = "_no_gradient/"
BRANCHES_DIFFER, STATISTICS_DIFFERED = "_branches_differ", "_statistics_differed"
SAME_BRANCHES = (
    "Batch norms, fsdp and hsdp need the same branches on every rank. Choose them with "
    "`draws.shared()` in the definition's `prepare`, or use backend.sharding=ddp and another norm."
)


def means(totals: Totals | dict[str, list[float]]) -> dict[str, float]:
    return {
        name: total / count
        for name, (total, count) in totals.items()
        if count and not name.startswith("_")
    }


def add_to(window: dict[str, list[float]], totals: Totals) -> None:
    for name, (total, count) in totals.items():
        sums = window.setdefault(name, [0.0, 0.0])
        sums[0] += total
        sums[1] += count
