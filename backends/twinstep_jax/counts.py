"""Lets parameters that always train together share one step count.

Each count is an array to pass, to advance and to correct Adam's bias with. Shared, they halve the
optimizer's kernels, and save a quarter of a step's arguments.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp


@jax.tree_util.register_static
@dataclass(frozen=True)
class CountOf:
    """Stands in a parameter's optimizer state for the count that another's holds."""

    parameter: str


def shared(states: Mapping[str, Any], histories: Mapping[str, Hashable]) -> dict[str, Any]:
    """Leaves a count only to the first of the parameters that have equal `histories`."""
    first: dict[Hashable, str] = {}

    def of(name: str, slots: Any) -> Any:
        if (holder := first.setdefault(histories[name], name)) == name:
            return slots
        return jax.tree.map(lambda each: CountOf(holder) if _is_count(each) else each, slots)

    return {name: of(name, slots) for name, slots in states.items()}


def with_count(states: Mapping[str, Any], name: str) -> Any:
    """Returns a parameter's state as its optimizer takes it."""

    def filled(slot: Any) -> Any:
        if not _is_shared(slot):
            return slot
        return next(filter(_is_count, jax.tree.leaves(states[slot.parameter])))

    return jax.tree.map(filled, states[name], is_leaf=_is_shared)


def shared_like(old: Any, new: Any) -> Any:
    """Undoes `with_count` for the state that follows `old`."""
    return jax.tree.map(lambda a, b: a if _is_shared(a) else b, old, new, is_leaf=_is_shared)


def _is_count(slot: Any) -> bool:
    return bool(jnp.issubdtype(slot.dtype, jnp.integer))


def _is_shared(slot: Any) -> bool:
    return isinstance(slot, CountOf)
