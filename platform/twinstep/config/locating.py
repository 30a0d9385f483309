"""Imports the class or function that a `_target_` names."""

import functools
import importlib
from collections.abc import Hashable
from types import ModuleType
from typing import Any

from twinstep.errors import UsageError, suggest
from twinstep.host import notebook, opened_files, packages


def locate(target: str) -> Any:
    """Imports the class or function that a `_target_` names."""
    return guarded(target).func


def guarded(target: str) -> functools.partial[Any]:
    """Returns the target as a partial with no arguments, through which Hydra checks its calls."""
    module = target.rpartition(".")[0]
    if not module or not all(target.split(".")):
        raise UsageError(f"_target_={target} should look like module.Class.")
    if target.startswith(notebook.PREFIX):
        notebook.require(target)
    if not packages.is_own(module):
        opened_files.start_watching()
    found, imported = _longest_module(target)
    for name in target.removeprefix(f"{imported}.").split("."):
        if not hasattr(found, name):
            public = (each for each in dir(found) if not each.startswith("_"))
            raise UsageError(f"_target_={target} does not exist. {suggest(name, public)}")
        found = getattr(found, name)
    if not callable(found) or not isinstance(found, Hashable):
        raise UsageError(f"_target_={target} cannot be used: it is not a class or a function.")
    return _through_hydra(target, found)


def _longest_module(target: str) -> tuple[Any, str]:
    """Imports as much of a dotted name as is a module, and returns that module and its name."""
    # Hydra would follow attributes, and take a package's function for its module of the same name.
    name = target.rpartition(".")[0]
    try:
        return importlib.import_module(name), name
    except ModuleNotFoundError as error:
        parent, _, attribute = (missing := error.name or "").rpartition(".")
        if parent and f"{name}.".startswith(f"{missing}."):
            module: ModuleType = importlib.import_module(parent)
            if hasattr(module, attribute):
                return module, parent
        raise UsageError(
            f"_target_={target} cannot be imported: {error}. "
            "Your own modules are found in the folder given by --config-dir, and beside it if "
            "it is named like conf/ or configs/."
        ) from None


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
