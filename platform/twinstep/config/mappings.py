"""Gives user code its groups of settings in the forms that it expects from Hydra."""

import re
from collections.abc import Mapping
from typing import Any

import yaml


class Settings(dict[Any, Any]):
    """Is a dictionary whose items are also attributes, as those of Hydra's `DictConfig` are."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"{name} is not among the settings {list(self)}.")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


for _dumper in (yaml.SafeDumper, yaml.Dumper):
    _dumper.add_representer(Settings, _dumper.represent_dict)


def escaped(text: str) -> str:
    """Escapes text so that OmegaConf finds no interpolation in it."""
    return re.sub(r"(\\*)\$\{", lambda match: 2 * match[1] + r"\${", text)


def inert(value: Any) -> Any:
    """Returns the same data with its text escaped, so that OmegaConf calls no resolver in it."""
    if type(value) in (dict, Settings):
        return {key: inert(each) for key, each in value.items()}
    if type(value) is list:
        return [inert(each) for each in value]
    return escaped(value) if isinstance(value, str) else value


def as_omegaconf(value: Mapping[Any, Any] | list[Any]) -> Any:
    from omegaconf import OmegaConf  # Loader workers import this module, and rarely get here.

    return OmegaConf.create(inert(value), flags={"allow_objects": True})
