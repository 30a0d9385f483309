"""Lets small parameters that train alike share one vector for each part of the optimizer's state.

Every array costs the host time in each step, and has kernels of its own to compile and to start.
A parameter on its own is a bundle of one, and keeps its shape.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import ModuleType
from typing import Any

from twinstep.contracts.optimization import Group, OptimizationPlan

Bundle = tuple[str, ...]
"""Names the parameters, in their order in the vector."""

MOST_NUMBERS = 2**14
"""Limits a parameter in a bundle. Copying a larger one in and out would take what is saved."""
FEWEST_PARAMETERS = 9
"""Leaves smaller bundles apart. XLA would fuse their joining into the update, as branches."""


def bundles_of(
    group: Group, plan: OptimizationPlan, weights: Mapping[str, Any], count: Callable[[str], int]
) -> list[Bundle]:
    """Divides a group's parameters into bundles, each of which trains or is frozen as a whole.

    `count` returns how many updates a parameter has had, since a bundle has one step count.
    """
    is_elementwise = not group.rule.backend and group.rule.name != "muon"
    alike: dict[Hashable, list[str]] = defaultdict(list)
    for name, options in group.parameters.items():
        weight = weights[name]
        if is_elementwise and weight.size <= MOST_NUMBERS and weight.sharding.is_fully_replicated:
            frozen = tuple(name in stage.frozen for stage in plan.stages.values())
            limits = tuple(plan.limits.get(name, ()))
            alike[options, limits, frozen, weight.dtype, count(name)].append(name)
    bundles = [tuple(names) for names in alike.values() if len(names) >= FEWEST_PARAMETERS]
    bundled = set(itertools.chain(*bundles))
    return bundles + [(name,) for name in group.parameters if name not in bundled]


def joined(xp: ModuleType, arrays: Sequence[Any]) -> Any:
    """Works with NumPy or `jax.numpy` as `xp`."""
    return arrays[0] if len(arrays) == 1 else xp.concatenate([each.ravel() for each in arrays])


def split(vector: Any, like: Sequence[Any]) -> list[Any]:
    """Undoes `joined`. A step count goes to every parameter."""
    if len(like) == 1 or not vector.ndim:
        return [vector] * len(like)
    ends = itertools.accumulate(each.size for each in like)
    return [vector[end - a.size : end].reshape(a.shape) for a, end in zip(like, ends, strict=True)]
