"""Reads a user's YAML files as editors and people write them."""

import itertools
import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from twinstep.errors import UsageError


class _TextLoader(yaml.SafeLoader):
    """Leaves numbers and booleans as the text that they were written as."""


for _kind in ("int", "float", "bool", "timestamp"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)
_TextLoader.add_multi_constructor("tag:yaml.org,2002:python/", lambda *_: None)


def read_yaml(path: Path) -> tuple[str, DictConfig]:
    """Returns the `# @package` line and the content of a YAML file in UTF-8 or UTF-16.

    Hydra reads only UTF-8, and misses that line behind a byte-order mark or a comment.
    """
    try:
        text = _text_of(path)
        if not isinstance(yaml.compose(text, yaml.SafeLoader), yaml.MappingNode | None):
            return _header(text), _without_keys(path, text)
        content: Any = OmegaConf.create(text)
    except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UsageError(f"{path} is not valid YAML in UTF-8 or UTF-16: {error}") from None
    except RecursionError:
        raise UsageError(f"{path} has an anchor that contains itself.") from None
    defaults = OmegaConf.to_container(content).get("defaults", [])  # type: ignore[union-attr]
    if not isinstance(defaults, list):
        raise UsageError(
            f"{path}: `defaults: {defaults}` should be a list, as in `defaults: [base, _self_]`."
        )
    return _header(text), content


def read_yaml_as_text(path: Path) -> tuple[str, DictConfig]:
    """Reads a file that `read_yaml` has accepted, with its numbers and booleans as text."""
    text = _text_of(path)
    return _header(text), OmegaConf.create(yaml.load(text, _TextLoader) or {})


def _without_keys(path: Path, text: str) -> Any:
    """Reads a file that is a list or holds nothing, and refuses one that is a single value."""
    if not isinstance(yaml.load(text, _TextLoader), list | None):
        raise UsageError(f"{path} should hold settings, as in `key: value`.")
    return OmegaConf.create(text)


def _text_of(path: Path) -> str:
    data = path.read_bytes()
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    return "\n".join(text.splitlines())


def _header(text: str) -> str:
    """Returns the `# @package` line from among the comments that come before any setting."""
    opening = itertools.takewhile(re.compile(r"\s*(#|%|---|$)").match, text.splitlines())
    found = (re.fullmatch(r"\s*#+\s*@package\s+(\S+)\s*(#.*)?", line) for line in opening)
    return next((f"# @package {match[1]}" for match in found if match), "")
