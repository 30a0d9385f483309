"""Composes the config. Hydra picks and merges the groups, and our own schemas check the values."""

import importlib
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import yaml
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, ListConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from twinstep.config import stored
from twinstep.config.components import locate
from twinstep.config.fields import fields_of
from twinstep.config.hydra_internals import ConfigLoader, delete_key
from twinstep.config.overrides import parse
from twinstep.config.schema import Config, DatasetConfig
from twinstep.config.serialization import add_defaults
from twinstep.config.validation import from_dict, is_url
from twinstep.errors import UsageError, suggest
from twinstep.host import packages

_HYDRA_KEYS = ("hydra.launcher.", "hydra.sweeper.", "hydra.help.", "hydra.mode", "hydra.searchpath")
_NAMED_ENTRIES = ("schedule.phases", "optimizer.updates", "needs")

OmegaConf.register_new_resolver("ratio", lambda a, b: float(a) / float(b), replace=True)


class Composer(ConfigLoader):
    def __init__(self, folders: Sequence[str] = (), config_name: str = "config") -> None:
        """Takes the folders of a user's configs and modules. The last one is searched first."""
        self.folders = [str(Path(each).expanduser().absolute()) for each in folders]
        self.config_name = config_name
        for folder in self.folders:
            if not Path(folder).is_dir():
                raise UsageError(f"--config-dir {folder} is not a folder.")
            if folder not in sys.path:
                sys.path.insert(0, folder)
        importlib.invalidate_caches()  # A notebook may have just written a module.
        super().__init__(packages.CONF, self.folders[::-1], _read_yaml)

    @property
    def flags(self) -> list[str]:
        """Returns the flags that a command needs, beside its overrides, to compose as this does."""
        named = [] if self.config_name == "config" else [f"--config-name={self.config_name}"]
        return [*(f"--config-dir={folder}" for folder in self.folders), *named]

    def config(self, overrides: Sequence[str], base: dict[str, Any] | None = None) -> Config:
        """Composes and validates a config. `base` is a stored one that replaces the experiment."""
        lines = list(overrides)
        composed = self.load_configuration(self.config_name, lines, RunMode.RUN, base=base)
        return from_dict(Config, {key: resolved(composed, key) for key in _own_keys(composed)})

    def target(self, group: str, option: str) -> str:
        composed = self.load_configuration(self.config_name, [f"{group}={option}"], RunMode.RUN)
        return str(composed[group]["_target_"])

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
        base: dict[str, Any] | None = None,
    ) -> DictConfig:
        parsed = [parse(line) for line in overrides]
        choices = [each for each in parsed if self._is_choice(each)]
        values = [each for each in parsed if each not in choices and not each.is_sweep_override()]
        try:
            if validate_sweep_overrides:
                self.validate_sweep_overrides_legal(parsed, run_mode, from_shell)
            for choice in choices:
                self._check_choice(choice)
            lines = [each.input_line or "" for each in choices]
            composed = super().load_configuration(config_name, lines, run_mode, from_shell, False)
            with open_dict(composed):
                self._complete(composed, choices, values, base)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError) as error:
            cause = error if str(error) else error.__cause__
            raise UsageError(str(cause).partition("\nConfig search path")[0].strip()) from None
        return composed

    def _is_choice(self, override: Override) -> bool:
        key = override.key_or_group
        is_group = self.repository.group_exists(key) and not isinstance(_value(override), dict)
        return is_group or key == "hydra.searchpath"

    def _check_choice(self, override: Override) -> None:
        group, value = override.key_or_group, _value(override)
        if group == "hydra.searchpath" or override.is_delete() or value is None:
            return
        options = self.get_group_options(group)
        for name in value if isinstance(value, list) else [value]:
            if not self.repository.config_exists(f"{group}/{name}"):
                key = override.get_key_element()
                raise UsageError(f"{key}={name} does not exist. {suggest(str(name), options)}")

    def _complete(
        self,
        composed: DictConfig,
        choices: list[Override],
        values: list[Override],
        base: dict[str, Any] | None,
    ) -> None:
        if "experiment" in composed:
            raise UsageError("An experiment's file must begin with the line: # @package _global_")
        if experiment := composed.hydra.runtime.choices.get("experiment"):
            OmegaConf.update(composed, "run.experiment", str(experiment), force_add=True)
        folder = next((_value(each) for each in values if each.key_or_group == "run.dir"), None)
        named = {*composed, *(each.key_or_group.removesuffix("._target_") for each in values)}
        if folder and not is_url(str(folder)) and not {"model", "dataset"} <= named:
            path = Path(OmegaConf.create({"dir": str(folder)}).dir).expanduser().absolute()
            base = stored.continuable(path)
        untrusted = _start_from(base, composed, choices) if base else set()
        for choice in choices:
            self._drop_leftovers(composed, choice)
        for override in values:
            _apply(composed, override)

        raw: Any = OmegaConf.to_container(composed, resolve=False)
        trusted = from_dict(tuple[str, ...], raw.get("run", {}).get("trust"), "run.trust")
        for target in untrusted.intersection(stored.targets(raw)):
            stored.check_trusted(target, trusted, self.folders)
        add_defaults(Config, raw)
        for key in _own_keys(raw):
            composed[key] = raw[key]

    def _drop_leftovers(self, composed: DictConfig, choice: Override) -> None:
        """Drops the experiment's model or dataset settings that the chosen one does not have."""
        group, option = choice.key_or_group, _value(choice)
        if (
            group not in ("model", "dataset")
            or not option
            or "_target_" not in composed.get(group, {})
        ):
            return
        own = self.repository.load_config(f"{group}/{option}")
        known = {
            *fields_of(locate(composed[group]["_target_"])),
            *fields_of(DatasetConfig),
            "_target_",
        }
        known |= set(own.config if own else ())
        for key in set(composed[group]) - known:
            del composed[group][key]
        facts = OmegaConf.select(composed, "declared.facts") or OmegaConf.create()
        for name, value in cast(dict, OmegaConf.to_container(facts)).items():
            if set(re.findall(rf"\$\{{{group}\.(\w+)", str(value))) - known:
                del facts[name]


def _read_yaml(path: Path) -> tuple[str, DictConfig | ListConfig]:
    """Returns the text and the content of a YAML file in UTF-8 or UTF-16.

    Hydra reads only UTF-8, and misses a `# @package` line behind a byte-order mark.
    """
    data = path.read_bytes()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        text = "\n".join(text.splitlines()).lstrip("\n").removeprefix("---\n")
        return text, OmegaConf.create(text)
    except (UnicodeError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UsageError(f"{path} is not valid YAML in UTF-8 or UTF-16: {error}") from None


def _own_keys(config: Any) -> list[str]:
    return [key for key in config if key != "hydra"]


def _value(override: Override) -> Any:
    return None if override.is_sweep_override() else override.value()


def resolved(config: DictConfig, key: str) -> Any:
    try:
        value = config[key]
        return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
    except OmegaConfBaseException as error:
        raise UsageError(f"{error.full_key or key}: {str(error).splitlines()[0]}") from None


def _start_from(base: dict[str, Any], composed: DictConfig, choices: list[Override]) -> set[str]:
    """Copies `base` over all groups that the command does not choose. Returns its `_target_`s."""
    base = {key: stored.inert(value) for key, value in base.items() if key != "hydra"}
    chosen = {each.key_or_group for each in choices}
    if "backend" in chosen:
        # Only the framework changes: precision is a training setting, and devices are still there.
        base["backend"] |= {"processes": None, "compile": None, **composed.backend}
    for key, value in base.items():
        if key not in chosen - {"backend"}:
            composed[key] = value
    return set(stored.targets(base))


def _apply(composed: DictConfig, override: Override) -> None:
    key = override.key_or_group
    if override.is_hydra_override() and not key.startswith(_HYDRA_KEYS):
        raise UsageError(
            f"{key} has no effect, because Twinstep manages folders and logs itself. "
            "See run.root and run.dir."
        )
    if override.is_delete():
        delete_key(composed, override)
        return
    adding = override.is_add() or override.is_force_add()
    for parent in _NAMED_ENTRIES:
        name = key.removeprefix(f"{parent}.").partition(".")[0]
        known = OmegaConf.select(composed, parent) or {}
        if key.startswith(f"{parent}.") and name not in known and not adding:
            hint = suggest(name, map(str, known), f"{parent}.")
            raise UsageError(f"{parent}.{name} does not exist. {hint} To add it, write +{key}=…")
    OmegaConf.update(composed, key, override.value(), merge=True, force_add=True)
