"""Decides which folder a config belongs in, and finds how it differs from what a folder holds."""

import hashlib
import json
from pathlib import Path
from typing import Any

from twinstep.config.schema import Config
from twinstep.config.serialization import (
    flatten,
    location_keys,
    marked_keys,
    to_dict,
    training_settings,
)
from twinstep.contracts.settings import Mark
from twinstep.errors import UsageError
from twinstep.host import packages
from twinstep.host.redaction import hidden
from twinstep.runs.folder import RunFolder
from twinstep.runs.state import Differences, RunState

LENGTH_KEY = "schedule.steps"


def short_hash(value: Any) -> str:
    """Hashes a JSON value to eight hexadecimal digits, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def base_folder(config: Config) -> Path:
    if config.run.dir:
        return Path(config.run.dir)
    settings = training_settings(config)
    for name, need in config.needs.items():
        # Only the folder's name counts, so that `run.root` can move.
        settings[f"needs.{name}.run"] = need.run and Path(need.run).name
    return Path(config.run.root, config.run.experiment, short_hash([config.backend.name, settings]))


def choose_folder(config: Config, suffix: str = "") -> RunFolder:
    """Returns the config's newest folder, or under `run.fresh` a new one with the next number.

    A folder that was trained before a default in the user's class changed is not the config's.
    """
    base = Path(f"{base_folder(config)}{suffix}")
    if config.run.dir and not config.run.fresh:
        return RunFolder(base)
    generations = {1: base} if RunFolder(base).exists() else {}
    for path in base.parent.iterdir() if base.parent.is_dir() else ():
        stem, _, number = path.name.rpartition("-")
        if stem == base.name and number.isdecimal() and RunFolder(path).exists():
            generations[int(number)] = path
    if not generations:
        return RunFolder(base)
    newest_first = (RunFolder(generations[n]) for n in sorted(generations, reverse=True))
    fitting = (run for run in newest_first if not changed_defaults(config, run))
    unused = RunFolder(Path(f"{base}-{max(generations) + 1}"))
    return unused if config.run.fresh else next(fitting, unused)


def previous_generation(config: Config, run: RunFolder) -> RunFolder | None:
    base, number = base_folder(config), run.path.name.rpartition("-")[2]
    if run.path == base or not number.isdecimal():
        return None
    return RunFolder(base if number == "2" else Path(f"{base}-{int(number) - 1}"))


def changed_defaults(config: Config, run: RunFolder) -> Differences:
    """Compares the defaults of the user's classes, which no hash covers, with the stored values."""
    groups = {"model": config.model, "dataset": config.dataset}
    groups = {key: each for key, each in groups.items() if not packages.is_own(each.target)}
    if not groups or not run.config_file.exists():
        return {}
    old, new = flatten(hidden(run.stored_config())), flatten(hidden(to_dict(groups)))
    exempt = marked_keys(config, Mark.OPERATIONAL) | location_keys(config)
    exempt.update(training_settings(config), run.state().settings)
    return {
        key: [old[key], value]
        for key, value in new.items()
        if old.get(key, value) != value and not any(f"{key}.".startswith(f"{e}.") for e in exempt)
    }


def changed_keys(config: Config, state: RunState) -> list[str]:
    old, new = hidden(state.settings), hidden(training_settings(config))
    return [key for key in old | new if old.get(key) != new.get(key)]


def movable_keys(config: Config) -> set[str]:
    return {key for key in location_keys(config) if key.startswith(("dataset.", "needs."))}


def differences(config: Config, run: RunFolder) -> Differences:
    """Returns the training settings that have changed.

    The location of the data does not count, because its fingerprint is compared instead.
    """
    state, movable = run.state(), movable_keys(config)
    keys = [key for key in changed_keys(config, state) if key not in movable]
    if not keys:
        return changed_defaults(config, run)
    old = flatten(run.stored_config()) | state.settings
    new = flatten(to_dict(config)) | training_settings(config)
    pairs = hidden({key: [old.get(key), new.get(key)] for key in keys})
    # A value that was a default, and is now given outright, is no change.
    return {k: v for k, v in pairs.items() if v[0] != v[1]} | changed_defaults(config, run)


def describe(changes: Differences) -> str:
    """Gives each change a line. Of a mapping, only the entries that differ get one."""
    lines = []
    for key, (old, new) in changes.items():
        both = isinstance(old, dict) and isinstance(new, dict)
        before, after = (flatten({key: each}) if both else {key: each} for each in (old, new))
        names = [name for name in before | after if before.get(name) != after.get(name)]
        lines += [f"\n  {name}: {before.get(name)} → {after.get(name)}" for name in names]
    return "".join(lines)


def similar_run(config: Config, run: RunFolder) -> tuple[RunFolder, list[str]] | None:
    """Finds a run beside `run` that differs from `config` only in length or in data paths."""
    tolerated = movable_keys(config) | {LENGTH_KEY}
    for other in (RunFolder(path.parent) for path in run.path.parent.glob("*/summary.json")):
        try:
            state = other.state()
        except UsageError:
            continue
        keys = changed_keys(config, state)
        if keys and tolerated.issuperset(keys) and state.checkpoint:
            return other, keys
    return None
