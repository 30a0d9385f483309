"""Makes a stored config the base of a new command. It may be someone else's, so it is only data."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from twinstep.config.components import locate
from twinstep.config.overrides import escaped
from twinstep.errors import UsageError
from twinstep.host import formats, packages

_FOR_ONE_COMMAND = ("dir", "stop_at", "accept_changes", "resume_from", "fresh", "trust")


def continuable(folder: Path) -> dict[str, Any]:
    """Reads a run's config, without the keys that were meant for one command only."""
    formats.read_summary(folder)  # This refuses a folder that is not a run, or is too new.
    config = formats.read_config(folder)
    config["run"] = {k: v for k, v in config.get("run", {}).items() if k not in _FOR_ONE_COMMAND}
    return config


def inert(value: Any) -> Any:
    """Returns the same data with its text escaped, so that OmegaConf calls no resolver in it."""
    if isinstance(value, Mapping):
        return {key: inert(each) for key, each in value.items()}
    if isinstance(value, list):
        return [inert(each) for each in value]
    return escaped(value) if isinstance(value, str) else value


def targets(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping) and "_target_" in value:
        yield str(value["_target_"])
    if isinstance(value, Mapping | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from targets(each)


def check_trusted(target: str, modules: Collection[str], folders: Collection[str]) -> None:
    """Refuses, without importing it, a target that is neither Twinstep's nor named by the user."""
    module, top = target.rpartition(".")[0], target.partition(".")[0]
    if any(module == each or module.startswith(f"{each}.") for each in modules):
        return
    if packages.is_own(target):
        found = locate(target)
        if dataclasses.is_dataclass(found) and packages.is_own(found.__module__):
            return
    elif (spec := PathFinder.find_spec(top, list(folders))) and spec.origin:
        return
    raise UsageError(
        f"The stored config names {target}, and importing it would run code that is not "
        f"Twinstep's. If you trust it, add run.trust={module}, or its folder as --config-dir."
    )
