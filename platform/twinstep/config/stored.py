"""Makes a stored config the base of a new command. It may be someone else's, so it is only data."""

import dataclasses
import sys
from collections.abc import Collection, Iterator, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from twinstep.config import harmless
from twinstep.config.fields import is_component
from twinstep.config.kinds import derives_from, is_network, is_own
from twinstep.config.locating import locate
from twinstep.errors import UsageError
from twinstep.host import formats, notebook, packages

_PARTS = ("twinstep.contracts.model.Definition", "twinstep.contracts.data.Dataset")
_FOR_ONE_COMMAND = ("dir", "stop_at", "accept_changes", "resume_from", "fresh", "trust")


def continuable(folder: Path) -> dict[str, Any]:
    """Reads a run's config, without the keys that were meant for one command only."""
    formats.read_summary(folder)  # This refuses a folder that is not a run, or is too new.
    config = formats.read_config(folder)
    config["run"] = {k: v for k, v in config.get("run", {}).items() if k not in _FOR_ONE_COMMAND}
    return config


def targets(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping) and "_target_" in value:
        yield str(value["_target_"])
    if isinstance(value, Mapping | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from targets(each)


def check_trusted(target: str, modules: Collection[str], folders: Collection[str]) -> None:
    """Refuses a target that is not Twinstep's, the user's, or a harmless part of a framework.

    A name says which module would be imported, and nothing is imported unless that is safe. It does
    not say what is reached through the module's attributes, so the object is then looked at too.
    """
    if not _is_trusted(target, modules, folders):
        raise UsageError(
            f"The stored config names {target}, and importing it would run code that is not "
            f"Twinstep's. If you trust it, add run.trust={target.rpartition('.')[0]}, or its "
            "folder as --config-dir."
        )


def _is_trusted(target: str, modules: Collection[str], folders: Collection[str]) -> bool:
    module = target.rpartition(".")[0]
    is_named, is_users = _is_within(module, modules), _is_in_folders(module, folders)
    if target.startswith(notebook.PREFIX) and not is_named:
        return notebook.defines(target)
    if packages.is_own(target) and not is_named:
        found = locate(target)
        # A component holds a target that is no `_target_`, and so would escape this check.
        return dataclasses.is_dataclass(found) and is_own(found) and not is_component(found)
    if module in modules:
        return True
    if not (is_named or is_users or _is_within(module, harmless.PACKAGES)):
        return False
    found = locate(target)
    home = getattr(found, "__module__", None) or ""
    if harmless.is_harmless(found):
        return True
    if is_named and (module in sys.modules or _is_within(home, modules)):
        return True
    # A user's module may hand on a model or dataset that it imports from a library.
    is_handed_on = module in sys.modules and (is_network(found) or derives_from(found, *_PARTS))
    return is_users and (_is_in_folders(home, folders) or is_handed_on)


def _is_within(module: str, parents: Collection[str]) -> bool:
    return any(f"{module}.".startswith(f"{each}.") for each in parents)


def _is_in_folders(module: str, folders: Collection[str]) -> bool:
    """Says whether importing a name would run a file of the user's, and no other."""
    top, *below = module.split(".")
    if not top or not (spec := PathFinder.find_spec(top, list(folders))):
        return False
    # A library may come first, as `hydra` does before the folder of that name among the configs.
    first = getattr(PathFinder.find_spec(top), "origin", None)
    is_hidden = first and first != spec.origin and packages.is_library(Path(first))
    if is_hidden or top in sys.builtin_module_names:
        return False
    if spec.origin:
        return not any(_is_run(Path(each)) for each in spec.submodule_search_locations or ())
    if first:
        return False
    # Any folder passes for a namespace package, even `runs/`.
    places = [Path(folder, top) for folder in folders]
    for name in below:
        if any(_is_run(each) or _is_run(each / name) for each in places):
            return False
        if any(
            (p / f"{name}.py").is_file() or (p / name / "__init__.py").is_file() for p in places
        ):
            return True
        places = [each / name for each in places]
    return False


def _is_run(folder: Path) -> bool:
    """Says whether a folder is a run or an export, and so may have come from someone else."""
    return (folder / "summary.json").exists() or (folder / "model.json").exists()
