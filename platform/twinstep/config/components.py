"""Imports and builds the classes that the config names by their `_target_`."""

import functools
import importlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from twinstep.errors import UsageError, suggest
from twinstep.host import opened_files, packages


@dataclass(frozen=True, kw_only=True)
class Component:
    """Holds a `_target_` and its arguments, which were checked against the target's signature."""

    target: str
    settings: Mapping[str, Any] = field(default_factory=dict)

    def build(self, **more: Any) -> Any:
        return _partial(self.target)(**self.settings, **more)

    @classmethod
    def supplied_to(cls, target: Any) -> tuple[str, ...]:
        """Names the arguments of `target` that Twinstep gives it, and that are not settings."""
        return ()


def locate(target: str) -> Any:
    """Imports the class or function that a `_target_` names."""
    return _partial(target).func


def _partial(target: str) -> functools.partial[Any]:
    # Hydra would follow attributes, and take a package's function for its module of the same name.
    module, _, name = target.rpartition(".")
    if not module or not all(target.split(".")):
        raise UsageError(f"_target_={target} should look like module.Class.")
    if not packages.is_own(module):
        opened_files.start_watching()
    try:
        imported = importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"_target_={target} cannot be imported: {error}. "
            "Your own modules are found in the folder given by --config-dir."
        ) from None
    if not hasattr(imported, name):
        public = (each for each in vars(imported) if not each.startswith("_"))
        raise UsageError(f"_target_={target} does not exist. {suggest(name, public)}")
    if not callable(found := getattr(imported, name)) or not isinstance(found, Hashable):
        raise UsageError(f"_target_={target} cannot be used: it is not a class or a function.")
    return _through_hydra(target, found)


@functools.cache
def _through_hydra(target: str, found: Any) -> functools.partial[Any]:
    """Has Hydra make a partial with no arguments, which also refuses targets such as `os.system`.

    Hydra is not given the arguments, since it would interpolate their text a second time.
    """
    # Loader workers import this module, and have no use for Hydra.
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate

    try:
        partial: functools.partial[Any] = instantiate({"_target_": found}, _partial_=True)
    except InstantiationException as error:
        if not isinstance(error.__cause__, ImportError):
            raise UsageError(f"_target_={target} cannot be used: {error}") from None
        partial = functools.partial(found)
    # Hydra looks the object up again by its own name, which may be missing or another object's.
    return partial if partial.func is found else functools.partial(found)
