"""Seeds the generators that a user's dataset draws from, so that its examples repeat exactly."""

import functools
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from twinstep.contracts.seeding import (
    is_generator,
    seed_global_generators,
    seeded,
    set_state,
    state_of,
)
from twinstep.data.collation import digest
from twinstep.host import packages

_DEEPEST, _LONGEST = 6, 64
"""Bounds the search for generators. A longer container holds data."""


class Generators:
    """Stands for the global generators, and for those that some objects hold or refer to."""

    def __init__(self, *holders: Any) -> None:
        self._holders = holders

    def __reduce__(self) -> Any:
        return type(self), self._holders  # A worker has modules of its own, so it searches anew.

    @functools.cached_property
    def _held(self) -> list[Any]:
        return [each for each in reachable(self._holders) if is_generator(each)]

    def seed(self, seed: int) -> None:
        seed_global_generators(seed)
        for number, generator in enumerate(self._held, 1):
            own = (seed + number) % 2**64
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(own).state
            elif isinstance(generator, np.random.RandomState):
                generator.seed(own % 2**32)
            else:
                (getattr(generator, "manual_seed", None) or generator.seed)(own)

    def states(self) -> list[Any]:
        """Returns the states of the generators that are held, for `restore`."""
        return [state_of(each) for each in self._held]

    def restore(self, states: list[Any]) -> None:
        for generator, state in zip(self._held, states, strict=True):
            set_state(generator, state)

    def read(self, dataset: Any, keys: Sequence[Any], seeds: Sequence[int]) -> list[Any]:
        """Returns each key's example under its own seed. The global generators are restored."""
        examples = []
        with seeded(0):
            for key, seed in zip(keys, seeds, strict=True):
                self.seed(seed)
                examples.append(dataset[key])
        return examples

    def repeats(self, dataset: Any, keys: Sequence[Any]) -> bool:
        """Says whether the seed decides these examples, and warns if it does not."""
        first, second = (digest(self.read(dataset, keys, range(len(keys)))) for _ in range(2))
        if first != second:
            warnings.warn(
                f"{type(dataset).__name__} gives another example for the same index and seed, so "
                "this run cannot be repeated or resumed exactly. Draw from a generator that is "
                "global or an attribute, and not from a new one without a seed.",
                stacklevel=1,
            )
        return first == second


def reachable(roots: Sequence[Any]) -> list[Any]:
    """Lists the objects in the attributes, closures and short containers below `roots`."""
    found = {id(each): each for each in roots}
    level = list(roots)
    for _ in range(_DEEPEST):
        children = {id(child): child for each in level for child in _children(each)}
        level = [child for key, child in children.items() if key not in found]
        found |= children
    return list(found.values())


def _children(node: Any) -> Iterator[Any]:
    if isinstance(node, dict | list | tuple):
        if len(node) <= _LONGEST:
            yield from node.values() if isinstance(node, dict) else node
    elif not isinstance(node, type | ModuleType | str | int | float):
        yield from getattr(node, "__dict__", {}).values()
        if isinstance(node, functools.partial):
            yield from (node.func, node.args, node.keywords)
        yield getattr(node, "__self__", None) if callable(node) else None
        for cell in (getattr(node, "__closure__", None) if callable(node) else None) or ():
            yield cell.cell_contents
        yield from _generators_of_module(getattr(node, "__module__", None))


def _generators_of_module(name: Any) -> list[Any]:
    names = getattr(sys.modules.get(name), "__dict__", {})
    if _is_library(names.get("__file__")):
        return []
    return [each for each in names.values() if is_generator(each)]


@functools.cache
def _is_library(file: str | None) -> bool:
    return bool(file and packages.is_library(Path(file)))
