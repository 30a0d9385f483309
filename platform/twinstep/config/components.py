"""Imports and builds the classes that the config names by their `_target_`."""

import functools
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from twinstep.errors import UsageError, suggest

_CHECKED: set[str] = set()


@dataclass(frozen=True, kw_only=True)
class Component:
    """Holds a `_target_` and its arguments, which were checked against the target's signature."""

    target: str
    settings: Mapping[str, Any] = field(default_factory=dict)

    def build(self, **more: Any) -> Any:
        return locate(self.target)(**self.settings, **more)

    @classmethod
    def supplied_to(cls, target: Any) -> tuple[str, ...]:
        """Names the arguments of `target` that Twinstep gives it, and that are not settings."""
        return ()


def locate(target: str) -> Any:
    """Imports the class or function that a `_target_` names."""
    module, _, name = target.rpartition(".")
    # Hydra takes a millisecond, and a sweep asks dozens of times for each trial.
    if target in _CHECKED and hasattr(sys.modules.get(module), name):
        return getattr(sys.modules[module], name)
    found = _partial(target).func
    if found is getattr(sys.modules[module], name, None):
        _CHECKED.add(target)
    return found


def _partial(target: str) -> functools.partial[Any]:
    """Imports a target through Hydra, and returns it as a partial with no arguments.

    Hydra is not given the arguments, since it would interpolate their text a second time.
    """
    # Loader workers import this module, and have no use for Hydra.
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate

    module, _, name = target.rpartition(".")
    if not module or not all(part.isidentifier() for part in target.replace("-", "_").split(".")):
        raise UsageError(f"_target_={target} should look like module.Class.")
    try:
        found: functools.partial[Any] = instantiate({"_target_": target}, _partial_=True)
    except InstantiationException as error:
        if not error.__cause__:
            raise UsageError(f"_target_={target} cannot be used: {error}") from None
        cause = error.__cause__.__cause__ or error.__cause__
    else:
        # Trust is given to modules, so a target may not reach through one to what it imports.
        if module in sys.modules:
            return found
        raise UsageError(f"_target_={target} should look like module.Class.")
    if module in sys.modules:
        public = (each for each in vars(sys.modules[module]) if not each.startswith("_"))
        raise UsageError(f"_target_={target} does not exist. {suggest(name, public)}")
    if isinstance(cause, ModuleNotFoundError | AttributeError) and _is_about(cause, target):
        raise UsageError(
            f"_target_={target} cannot be imported: {cause}. "
            "Your own modules are found in the folder given by --config-dir."
        )
    raise cause


def _is_about(cause: ModuleNotFoundError | AttributeError, target: str) -> bool:
    """Tells a wrong path from an error inside the user's module, whose traceback is wanted."""
    return isinstance(cause, ModuleNotFoundError) or cause.name in target.split(".")
