"""Composition. Hydra picks and merges the groups; values are checked against our own schemas."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from twinstep import packages
from twinstep.config import stored
from twinstep.config.overrides import parse
from twinstep.config.reading import is_url, read, slots
from twinstep.config.schema import Config, DatasetConfig
from twinstep.config.types import locate
from twinstep.config.writing import add_defaults
from twinstep.errors import UsageError, suggest
from twinstep.runs.folder import RunFolder

_HYDRA_KEYS = ("hydra.launcher.", "hydra.sweeper.", "hydra.help.", "hydra.mode", "hydra.searchpath")
_NAMED_ENTRIES = ("schedule.phases", "optimizer.updates", "needs")

OmegaConf.register_new_resolver("ratio", lambda a, b: float(a) / float(b), replace=True)


class Composer(ConfigLoaderImpl):
    def __init__(self, folders: Sequence[str] = (), config_name: str = "config") -> None:
        """`folders` hold a user's configs and modules."""
        search_path = create_config_search_path(str(packages.CONF))
        self.folders, self.config_name = [str(Path(f).absolute()) for f in folders], config_name
        for folder in self.folders:
            if not Path(folder).is_dir():
                raise UsageError(f"--config-dir {folder} is not a folder.")
            search_path.prepend("user", f"file://{folder}", SearchPathQuery(provider="main"))
            if folder not in sys.path:
                sys.path.insert(0, folder)
        super().__init__(search_path)
        for source in self.get_sources():
            if source.provider == "user":
                source.__class__ = _SavedByPeople

    @property
    def flags(self) -> list[str]:
        """What a command needs, beside its overrides, to compose as this does."""
        named = [] if self.config_name == "config" else [f"--config-name={self.config_name}"]
        return [*(f"--config-dir={folder}" for folder in self.folders), *named]

    def config(self, overrides: Sequence[str], base: dict[str, Any] | None = None) -> Config:
        """`base` is stored data that takes the place of an experiment."""
        lines = list(overrides)
        composed = self.load_configuration(self.config_name, lines, RunMode.RUN, base=base)
        return read(Config, {key: resolved(composed, key) for key in _own_keys(composed)})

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
            base = stored.continuable(RunFolder(path))
        untrusted = _start_from(base, composed, choices) if base else set()
        for choice in choices:
            self._drop_leftovers(composed, choice)
        for override in values:
            _apply(composed, override)

        raw: Any = OmegaConf.to_container(composed, resolve=False)
        trusted = read(tuple[str, ...], raw.get("run", {}).get("trust"), "run.trust")
        for target in untrusted.intersection(stored.targets(raw)):
            stored.check_trusted(target, trusted, self.folders)
        add_defaults(Config, raw)
        for key in _own_keys(raw):
            composed[key] = raw[key]

    def _drop_leftovers(self, composed: DictConfig, choice: Override) -> None:
        """What an experiment set for its own model or dataset lapses if the chosen one lacks it."""
        group, option = choice.key_or_group, _value(choice)
        if (
            group not in ("model", "dataset")
            or not option
            or "_target_" not in composed.get(group, {})
        ):
            return
        own = self.repository.load_config(f"{group}/{option}")
        known = {*slots(locate(composed[group]["_target_"])), *slots(DatasetConfig), "_target_"}
        known |= set(own.config if own else ())
        for key in set(composed[group]) - known:
            del composed[group][key]
        facts = OmegaConf.select(composed, "declared.facts") or OmegaConf.create()
        for name, value in cast(dict, OmegaConf.to_container(facts)).items():
            if set(re.findall(rf"\$\{{{group}\.(\w+)", str(value))) - known:
                del facts[name]


class _SavedByPeople(FileConfigSource):
    """Hydra reads only UTF-8, and misses a `# @package` line behind a byte-order mark."""

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        data = path.read_bytes()
        try:
            text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
            text = "\n".join(text.splitlines()).lstrip("\n").removeprefix("---\n")
            config = OmegaConf.create(text)
        except (UnicodeError, yaml.YAMLError, OmegaConfBaseException) as error:
            raise UsageError(f"{path} is not valid YAML in UTF-8 or UTF-16: {error}") from None
        return ConfigResult(
            self.provider, f"file://{self.path}", config, self._get_header_dict(text)
        )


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
    """Replaces all but the groups that the command chooses. Returns the stored `_target_`s."""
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
        ConfigLoaderImpl._apply_overrides_to_config([override], composed)
        return
    adding = override.is_add() or override.is_force_add()
    for parent in _NAMED_ENTRIES:
        name = key.removeprefix(f"{parent}.").partition(".")[0]
        known = OmegaConf.select(composed, parent) or {}
        if key.startswith(f"{parent}.") and name not in known and not adding:
            hint = suggest(name, map(str, known), f"{parent}.")
            raise UsageError(f"{parent}.{name} does not exist. {hint} To add it, write +{key}=…")
    OmegaConf.update(composed, key, override.value(), merge=True, force_add=True)
