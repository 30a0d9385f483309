"""Seeds the global generators, which a user's classes may draw from as they are built."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


def seed_host_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


def seed_global_generators(seed: int) -> None:
    """Seeds Python's, NumPy's and, if it is imported, torch's generator for the CPU."""
    seed_host_generators(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Seeds Python's, NumPy's and, if it is imported, torch's generator, and restores them.

    With None, they are left alone.
    """
    if seed is None:
        yield
        return
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        seed_global_generators(seed)
        yield


def built_with_seed(seed: int | None, build: Callable[[], T]) -> T:
    """Calls `build` with the generators seeded. If it imports torch, it is called once more."""
    if seed is None:
        return build()
    had_torch = "torch" in sys.modules
    with seeded(seed):
        built = build()
    return built if had_torch or "torch" not in sys.modules else built_with_seed(seed, build)


def is_generator(value: Any) -> bool:
    """Says whether a value is one of Python's, NumPy's or torch's random generators."""
    torch = sys.modules.get("torch")
    kinds = random.Random, np.random.Generator, np.random.RandomState
    is_seedable = isinstance(value, (*kinds, *([torch.Generator] if torch else [])))
    return is_seedable and not isinstance(value, random.SystemRandom)


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)
