"""Composes the config. Hydra picks and merges the groups, and our own schemas check the values."""

import copy
import difflib
import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self, cast, get_args

import yaml
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from twinstep import terminal
from twinstep.config import foreign, interpolation, projects, secrets, stored
from twinstep.config.applying import apply_override
from twinstep.config.brought import defer_to_users_code, has_own_data
from twinstep.config.components import DIRECTIVES, locate
from twinstep.config.debugging import shortened_if_fast
from twinstep.config.fields import fields_of, options_of, variadic
from twinstep.config.hydra_internals import ConfigLoader
from twinstep.config.interpolation import FREE, resolved
from twinstep.config.kinds import is_written_for_hydra
from twinstep.config.mappings import inert
from twinstep.config.overrides import as_written, destination, literal, parse
from twinstep.config.schema import Config, DatasetConfig
from twinstep.config.serialization import add_defaults
from twinstep.config.spelling import Spellings, respell, spellings_of
from twinstep.config.validation import absolute_path, from_dict, is_url
from twinstep.config.yaml_files import read_yaml, read_yaml_as_text
from twinstep.errors import UsageError, suggest
from twinstep.host import packages

_LONGEST_KEY = 250  # Hydra looks for a file of that name.
_DEBUG_MODES = get_args(options_of(fields_of(Config)["debug"].hint)[0])
_KEPT_BESIDE_STORED = ("hydra", "run", "eval", "schedule", *FREE)


class _Merged(NamedTuple):
    """Holds the files of one choice of groups, merged and before any value is overridden."""

    whole: DictConfig
    lean: DictConfig
    """Holds the same without most of Hydra's own settings, which are slow to copy."""
    spellings: Spellings


class Composer(ConfigLoader):
    def __init__(self, folders: Sequence[str] = (), config_name: str = "config") -> None:
        """Takes the folders of a user's configs and modules. The last one is searched first."""
        self.folders = [_config_dir(str(each)) for each in folders]
        self.config_name = re.sub(r"\.ya?ml$", "", config_name)
        projects.make_importable(self.folders)
        super().__init__(packages.CONF, self.folders[::-1], read_yaml)
        if not self.repository.config_exists(self.config_name):
            raise UsageError(
                f"--config-name={config_name} is in no config folder. "
                f"{suggest(self.config_name, self.get_group_options(''))} "
                "Name your folder with --config-dir."
            )
        self._launching: dict[str, Any] = {}
        self._is_stored = False
        self._merged: dict[tuple[Any, ...], _Merged] = {}
        self.keeps_spelling = True
        self.is_for_display = False
        """Says that the whole config will be resolved, even what no setting refers to."""
        self.respelled: dict[str, str] = {}
        """Holds the latest config's text settings that look like numbers, by dotted key."""

    def without_spelling(self) -> Self:
        """Returns a composer that reads the text `1.10` as `1.1`, as some stored runs did."""
        other = copy.copy(self)
        other.keeps_spelling = False
        return other

    @property
    def flags(self) -> list[str]:
        """Returns the flags that a command needs, beside its overrides, to compose as this does."""
        named = [] if self.config_name == "config" else [f"--config-name={self.config_name}"]
        return [*(f"--config-dir={folder}" for folder in self.folders), *named]

    def config(self, overrides: Sequence[str], base: dict[str, Any] | None = None) -> Config:
        """Composes and validates a config. `base` is a stored one that replaces the experiment."""
        lean = not any("hydra" in line for line in overrides)
        composed, raw = self._compose(self.config_name, overrides, RunMode.RUN, base, lean=lean)
        foreign.refuse_foreign(raw)
        if not raw.get("model") and (hint := projects.forgotten_folder(self.folders)):
            raise UsageError(f"No model is chosen. Add +experiment=… for a built-in one. {hint}")
        # OmegaConf takes most of a trial's time, so it gets only the groups that interpolate.
        live = _interpolating(raw)
        _fill(composed, raw, live)
        values = {k: resolved(composed, k) if k in live else raw[k] for k in _settings(raw)}
        self._refuse_unused(composed, raw, overrides)
        secrets.refuse_placeholders(values)
        return shortened_if_fast(from_dict(Config, values))

    def _refuse_unused(
        self, composed: DictConfig, raw: dict[str, Any], overrides: Sequence[str]
    ) -> None:
        parsed = [parse(line) for line in overrides]
        if free := [each for each in parsed if destination(each).partition(".")[0] in FREE]:
            # A trial gets none of Hydra's overrides, but the launcher may be what uses the entry.
            users = {key: raw[key] for key in _settings(raw)} | self._launching
            _fill(composed, raw | users, [*_own_keys(raw), *self._launching])
            interpolation.refuse_unused(composed, free, list(users), self._is_stored)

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
        checks_sweeps = validate_sweep_overrides
        composed, raw = self._compose(config_name, overrides, run_mode, base, checks_sweeps)
        _fill(composed, raw, _own_keys(raw))
        self._launching = {kind: raw["hydra"][kind] for kind in ("launcher", "sweeper")}
        if self.is_for_display:
            interpolation.keep_unresolvable(composed, _settings(raw))
        return composed

    def _compose(
        self,
        config_name: str | None,
        overrides: Sequence[str],
        run_mode: RunMode,
        base: dict[str, Any] | None,
        checks_sweeps: bool = True,
        lean: bool = False,
    ) -> tuple[DictConfig, dict[str, Any]]:
        """Returns the overridden config, and its unresolved values with all defaults added."""
        try:
            parsed = [parse(line) for line in overrides]
            choices = [each for each in parsed if self._is_choice(each)]
            values = [e for e in parsed if e not in choices and not e.is_sweep_override()]
            if checks_sweeps:
                self.validate_sweep_overrides_legal(parsed, run_mode, from_shell=True)
            choices = [self._checked_choice(each) for each in choices]
            lines = [each.input_line or "" for each in choices]
            # In that mode Hydra allows `model: ???` among the defaults, which `base` makes up for.
            run_mode = RunMode.MULTIRUN if base else run_mode
            if (key := (config_name, run_mode, *lines)) not in self._merged:
                self._merged[key] = self._merge(config_name, run_mode, *lines)
            merged = self._merged[key]
            composed = copy.deepcopy(merged.lean if lean else merged.whole)
            with open_dict(composed):
                raw = self._complete(composed, choices, values, base, dict(merged.spellings))
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError) as error:
            raise _refusal(error) from None
        return composed, raw

    def _merge(self, config_name: str | None, run_mode: RunMode, *choices: str) -> _Merged:
        arguments = config_name, list(choices), run_mode, True, False
        try:
            whole = super().load_configuration(*arguments)
        except RecursionError:
            raise UsageError(
                f"A config includes itself, through the `defaults` of "
                f"{' '.join(choices) or config_name}. To extend another file, give yours another "
                "name. `_self_` stands for the file's own settings."
            ) from None
        except (ValueError, TypeError, AssertionError, OSError) as error:
            # Hydra reports a malformed entry of `defaults` in these ways.
            raise UsageError(f"{' '.join(choices) or config_name}: {_refusal(error)}") from None
        values: Any = OmegaConf.to_container(whole)
        spellings: Spellings = {}
        if self.folders:
            if not values["hydra"]["run"]["dir"].startswith("outputs/${now"):
                _warn_once("hydra.run.dir has no effect. Runs go to run.root, or to run.dir.")
            texts = ConfigLoader(packages.CONF, self.folders[::-1], read_yaml_as_text)
            written = OmegaConf.to_container(texts.load_configuration(*arguments))
            spellings = spellings_of(values, written)
        runtime = {"runtime": {"choices": values.pop("hydra")["runtime"]["choices"]}}
        lean = whole if "hydra" in str(values) else OmegaConf.create(values | {"hydra": runtime})
        return _Merged(whole, lean, spellings)

    def _is_choice(self, override: Override) -> bool:
        key = override.key_or_group
        if len(key) > _LONGEST_KEY:
            raise UsageError(
                f"{key[:40]}… is too long for a key, which may have {_LONGEST_KEY} letters."
            )
        if key == "debug" and not override.is_add():
            option = _value(override)  # A project may have a group of this name.
            return option not in _DEBUG_MODES and self.repository.config_exists(f"debug/{option}")
        is_group = self.repository.group_exists(key) and not isinstance(_value(override), dict)
        return is_group or key == "hydra.searchpath"

    def _checked_choice(self, override: Override) -> Override:
        group, key = override.key_or_group, override.get_key_element()
        if group == "hydra.searchpath" or override.is_delete() or override.is_sweep_override():
            return override
        value = as_written(override.input_line or "").value()
        for name in value if isinstance(value, list) else [value]:
            if (
                name is None
                or len(str(name).encode()) > _LONGEST_KEY
                or not self.repository.config_exists(f"{group}/{name}")
            ):
                hint = suggest(str(name), self.get_group_options(group))
                if name is None:
                    raise UsageError(f"{key}=null chooses nothing. {hint}")
                if forgotten := projects.forgotten_folder(self.folders):
                    hint += f"\n{forgotten}"
                raise UsageError(f"{key}={name} does not exist. {hint}")
        is_number = isinstance(override.value(), int | float)
        return parse(literal(key, str(value))) if is_number else override

    def _complete(
        self,
        composed: DictConfig,
        choices: list[Override],
        values: list[Override],
        base: dict[str, Any] | None,
        spellings: Spellings,
    ) -> dict[str, Any]:
        if "experiment" in composed:
            raise UsageError("An experiment's file must begin with the line: # @package _global_")
        if experiment := composed.hydra.runtime.choices.get("experiment"):
            OmegaConf.update(composed, "run.experiment", str(experiment), force_add=True)
        folders = (each for each in values if each.key_or_group == "run.dir")
        folder = next((as_written(each.input_line or "").value() for each in folders), None)
        if folder and not is_url(str(folder)) and not _names_model_and_data(composed, values):
            base = stored.continuable(self._stored_run(str(folder)))
        self._is_stored = bool(base)
        untrusted = _start_from(base, composed, choices) if base else set()
        for choice in choices:
            self._drop_leftovers(composed, choice)
        for override in values:
            apply_override(composed, override)
            written = as_written(override.input_line or "").value()
            spellings |= spellings_of(override.value(), written, override.key_or_group)

        raw: Any = OmegaConf.to_container(composed, resolve=False)
        trust = run.get("trust") if isinstance(run := raw.get("run"), dict) else None
        trusted = from_dict(tuple[str, ...], trust, "run.trust")
        for target in untrusted.intersection(stored.targets(raw)):
            stored.check_trusted(target, trusted, projects.import_roots(self.folders))
        secrets.declare_secrets(raw)
        self.respelled = respell(Config, raw, spellings) if self.keeps_spelling else {}
        defer_to_users_code(raw)
        add_defaults(Config, raw)
        for kind in ("launcher", "sweeper"):
            if any(key.startswith(f"hydra.{kind}.") for key in self.respelled):
                composed.hydra[kind] = raw["hydra"][kind]
        return dict(raw)

    def _stored_run(self, folder: str) -> Path:
        """Returns the folder that `run.dir` names, or else an existing one under its number."""
        path = Path(absolute_path(str(OmegaConf.create({"dir": folder}).dir), "run.dir"))
        if not path.exists() and re.fullmatch(r"[\w.+-]+", folder, re.ASCII):
            number = Path(str(parse(f"dir={folder}").value())).absolute()
            return number if number.exists() else path
        return path

    def _drop_leftovers(self, composed: DictConfig, choice: Override) -> None:
        """Drops the experiment's model or dataset settings that the chosen one does not have."""
        group, option = choice.key_or_group, _value(choice)
        if (
            group not in ("model", "dataset")
            or destination(choice) != group
            or not option
            or not isinstance(composed.get(group), DictConfig)
            or not isinstance(composed[group].get("_target_"), str)
        ):
            return
        own = self.repository.load_config(f"{group}/{option}")
        target = locate(composed[group]["_target_"])
        has_experiment = composed.hydra.runtime.choices.get("experiment")
        if variadic(target) and (is_written_for_hydra(target) or not has_experiment):
            return
        known = {
            *fields_of(target),
            *(field.name for field in fields_of(target).values()),
            *fields_of(DatasetConfig.schema_for(target)),
            "_target_",
            *DIRECTIVES,
        }
        known |= set(own.config if own else ())
        for key in set(composed[group]) - known:
            del composed[group][key]
            if self.folders and difflib.get_close_matches(str(key), known, cutoff=0.8):
                _warn_once(
                    f"{group}={option} has no {key}, which is dropped. {suggest(key, known)}"
                )
        facts = OmegaConf.select(composed, "declared.facts") or OmegaConf.create()
        for name, value in cast(dict, OmegaConf.to_container(facts)).items():
            if set(re.findall(rf"\$\{{{group}\.(\w+)", str(value))) - known:
                del facts[name]


def _names_model_and_data(composed: DictConfig, values: list[Override]) -> bool:
    given = {each.key_or_group: each.value() for each in values}
    named = {*composed, *(key.removesuffix("._target_") for key in given)}
    if "model" not in named or not named.isdisjoint({"dataset", "dataset.train"}):
        return "model" in named
    written: Any = OmegaConf.to_container(composed)
    model = {"_target_": given["model._target_"]} if "model._target_" in given else None
    return has_own_data(written | {"model": model or given.get("model", written.get("model"))})


def _interpolating(raw: dict[str, Any]) -> list[str]:
    """Returns the top-level keys that hold an interpolation, or that one may refer to."""
    keys = _own_keys(raw)
    holding = [key for key in keys if "${" in str(raw[key])]
    text = str([raw[key] for key in holding])
    if re.search(r"\$\{(?!oc\.env:|ratio:|[\w.]+\})", text):  # It could refer to anything.
        return keys
    return [key for key in keys if key in holding or str(key) in text]


def _fill(composed: DictConfig, raw: dict[str, Any], keys: list[str]) -> None:
    try:
        with open_dict(composed):
            for key in keys:
                composed[key] = raw[key]
    except OmegaConfBaseException as error:
        raise _refusal(error) from None


def _config_dir(text: str) -> str:
    absolute_path(text, "--config-dir")
    if not (folder := Path(text).expanduser().absolute()).is_dir():
        raise UsageError(f"--config-dir {folder} is not a folder.")
    return str(folder)


def _refusal(error: BaseException) -> UsageError:
    cause = error if str(error) else error.__cause__ or "`defaults` is not valid."
    message = str(cause).partition("\nConfig search path")[0].strip()
    if (found := re.search(r"Could not override '(\w+)'", message)) and foreign.advice_on(found[1]):
        message = f"{message[: found.end()]}. {foreign.advice_on(found[1])}"
    return UsageError(message)


@functools.cache
def _warn_once(message: str) -> None:
    terminal.warn(message)


def _own_keys(config: Any) -> list[str]:
    return [key for key in config if key != "hydra"]


def _settings(config: Any) -> list[str]:
    return [key for key in _own_keys(config) if key not in FREE]


def _value(override: Override) -> Any:
    return None if override.is_sweep_override() else override.value()


def _start_from(base: dict[str, Any], composed: DictConfig, choices: list[Override]) -> set[str]:
    """Copies `base` over all groups that the command does not choose. Returns its `_target_`s."""
    base = {key: inert(value) for key, value in base.items() if key != "hydra"}
    chosen = {destination(each).partition(".")[0] for each in choices}
    for key in set(composed) - chosen - set(_KEPT_BESIDE_STORED):
        del composed[key]  # The folder's own config.yaml may describe quite another run.
    if "backend" in chosen:
        # Only the framework changes: precision is a training setting, and devices are still there.
        base["backend"] |= {"processes": None, "compile": None, **composed.backend}
    for key, value in base.items():
        if key not in chosen - {"backend"}:
            composed[key] = value
    return set(stored.targets(base))
