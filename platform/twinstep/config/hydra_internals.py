"""Holds every use of Hydra's private API. `pyproject.toml` bounds Hydra's version for its sake.

Hydra's public API composes only through one global instance, and runs a command line only by
calling a task itself.
"""

import argparse
import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from antlr4 import CommonTokenStream, InputStream
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository, ConfigRepository
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.defaults_list import Overrides, _create_defaults_list
from hydra._internal.grammar.functions import Functions
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.default_element import ConfigDefault, GroupDefault
from hydra.core.override_parser.overrides_parser import OverridesParser, create_functions
from hydra.core.override_parser.overrides_visitor import HydraOverrideVisitor
from hydra.core.override_parser.types import Override
from hydra.errors import ConfigCompositionException
from hydra.grammar.gen.OverrideLexer import OverrideLexer
from hydra.grammar.gen.OverrideParser import OverrideParser
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, ListConfig

ReadYaml = Callable[[Path], tuple[str, DictConfig | ListConfig]]
"""Returns a file's header and its parsed content."""


class ConfigLoader(ConfigLoaderImpl):
    """Extends Hydra's loader to search the user's `folders` in order, and then the `own` one."""

    def __init__(self, own: Path, folders: Sequence[str], read: ReadYaml) -> None:
        search_path = create_config_search_path(str(own))
        for folder in folders:
            search_path.prepend("user", f"file://{folder}", SearchPathQuery(provider="main"))
        super().__init__(search_path)
        self._own = own
        for source in self.get_sources():
            if source.provider == "user":
                source.__class__ = _UserSource
                vars(source)["read"] = read

    def _parse_overrides_and_create_caching_repo(
        self, config_name: str | None, overrides: list[str]
    ) -> tuple[list[Override], CachingConfigRepository]:
        """Completes the primary config's `defaults` with those of ours that no file has.

        So our groups can be chosen under anyone's primary config, and any file may bring its own
        `model`. The list is changed in the cache, which lasts for one composition.
        """
        parsed, files = super()._parse_overrides_and_create_caching_repo(config_name, overrides)
        is_ours_alone = all(each.provider != "user" for each in self.get_sources())
        if is_ours_alone or not config_name or not (primary := files.load_config(config_name)):
            return parsed, files
        ours = ConfigRepository(create_config_search_path(str(self._own))).load_config("config")
        assert ours and ours.defaults_list
        listed = [] if primary.provider == "main" else list(primary.defaults_list or ())
        listed += [] if any(each.is_self() for each in listed) else [ConfigDefault(path="_self_")]
        primary.defaults_list = listed

        added = [each for each in parsed if each.is_add() and each.key_or_group == "experiment"]
        if added and "experiment" in _choices(files, config_name, []).known_choices:
            parsed = [_parsed(str(o.input_line)[1:]) if o in added else o for o in parsed]
        chosen = _choices(files, config_name, parsed)
        for each in reversed([d for d in ours.defaults_list if isinstance(d, GroupDefault)]):
            if each.group not in (
                chosen.override_choices if each.override else chosen.known_choices
            ):
                default = GroupDefault(
                    group=f"/{each.group}", value=each.value, override=each.override
                )
                listed.insert(len(listed) if each.override else 0, default)
        # Twinstep writes its own logs, so a plugin for Hydra's need not be installed.
        logs = {"hydra/job_logging", "hydra/hydra_logging"} & chosen.override_choices.keys()
        return [*parsed, *(_parsed(f"{group}=default") for group in sorted(logs))], files


def _parsed(line: str) -> Override:
    return OverridesParser.create().parse_overrides([line])[0]


def _choices(files: CachingConfigRepository, name: str, overrides: list[Override]) -> Overrides:
    """Walks the `defaults` lists, to find which groups they have and which they override."""
    found = Overrides(files, overrides)
    with contextlib.suppress(ConfigCompositionException):  # The composition itself reports it.
        _create_defaults_list(files, name, found, prepend_hydra=False, skip_missing=True)
    return found


class _UserSource(FileConfigSource):
    read: ReadYaml

    def load_config(self, config_path: str) -> ConfigResult:
        text, config = self.read(self._file(config_path))
        header = self._get_header_dict(text)
        return ConfigResult(self.provider, f"file://{self.path}", config, header)

    def is_config(self, config_path: str) -> bool:
        return _is_file(self._file(config_path))

    def _file(self, config_path: str) -> Path:
        """Returns a config's file, which ends in `.yaml` or else in `.yml`."""
        usual = Path(self.path, self._normalize_file_name(config_path))
        short = Path(self.path, f"{config_path.removesuffix('.yml')}.yml")
        return short if _is_file(short) and not _is_file(usual) else usual


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113  (a Path raises if the name is too long)


class _TextVisitor(HydraOverrideVisitor):
    """Leaves numbers and booleans as text, except as arguments of a function that computes."""

    def __init__(self, functions: Functions) -> None:
        super().__init__(functions)
        self._computing = 0

    def visitFunction(self, ctx: Any) -> Any:
        computes = ctx.getChild(0).getText() not in ("choice", "tag", "shuffle")
        self._computing += computes
        result = super().visitFunction(ctx)
        self._computing -= computes
        return result

    def visitPrimitive(self, ctx: Any) -> Any:
        value = super().visitPrimitive(ctx)
        as_text = isinstance(value, int | float) and not self._computing
        return ctx.getText().strip() if as_text else value


def parse_as_text(line: str) -> Override:
    """Parses an override that is known to be valid, with its numbers and booleans as written."""
    parser = OverrideParser(CommonTokenStream(OverrideLexer(InputStream(line))))
    override: Override = _TextVisitor(create_functions()).visit(parser.override())
    override.input_line = line
    return override


def delete_key(config: DictConfig, override: Override) -> None:
    """Applies an override of the form `~key` or `~key=value`."""
    ConfigLoaderImpl._apply_overrides_to_config([override], config)


def combinations(sweeps: list[Override]) -> list[list[str]]:
    """Returns the overrides of each trial in a grid, in Hydra's order."""
    return BasicSweeper.split_arguments(sweeps, None)[0]


def argument_parser() -> argparse.ArgumentParser:
    """Returns a parser with Hydra's own flags."""
    return get_args_parser()


def application(loader: ConfigLoader) -> Hydra:
    """Returns the object that prints `--help`, `--cfg`, `--info` and shell completions."""
    return Hydra("twinstep", loader)
