"""Reads the files of runs, checkpoints and exports, and checks their format's version."""

import functools
import json
from pathlib import Path
from typing import Any

import yaml

from twinstep import terminal
from twinstep.errors import UsageError

FORMAT_VERSION = 2
"""Holds the version of the format of run folders, checkpoints and exports."""
SUMMARY, CONFIG = "summary.json", "config.yaml"
SPARE_SUMMARY = ".summary.spare"


def read_versioned(path: Path) -> dict[str, Any]:
    """Reads a JSON object of a known format. Damage raises `OSError` or `ValueError`."""
    value = json.loads(path.read_text(encoding="utf-8-sig"))
    if not isinstance(value, dict) or not isinstance(value.get("format_version"), int):
        raise ValueError(f"{path.name} has no format_version")
    if value["format_version"] > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {value['format_version']}, newer than this Twinstep's "
            f"{FORMAT_VERSION}. Upgrade Twinstep."
        )
    return value


def read_summary(folder: Path) -> dict[str, Any]:
    """Reads a run folder's summary as a dictionary, or its spare copy if it is damaged."""
    if not (path := folder / SUMMARY).is_file():
        raise UsageError(f"{terminal.pasteable(folder)} is not a run folder: it has no {SUMMARY}.")
    try:
        return read_versioned(path)
    except (OSError, ValueError) as error:
        damage = f"{path} is damaged: {error}"
    try:
        spare = read_versioned(folder / SPARE_SUMMARY)
    except (OSError, ValueError):
        raise UsageError(
            f"{damage}. Restore it, or add run.fresh=true to start again. init_from can name a "
            "folder in the run's checkpoints/."
        ) from None
    _warn_once(f"{damage}. Its spare copy is read instead.")
    return spare


_warn_once = functools.cache(terminal.warn)


def read_config(folder: Path) -> dict[str, Any]:
    """Reads a run folder's config. Nothing in it is interpolated, constructed or imported."""
    try:
        config = yaml.safe_load((folder / CONFIG).read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"{folder / CONFIG} cannot be read: {error}") from None
    if not isinstance(config, dict):
        raise UsageError(f"{folder / CONFIG} holds no config.")
    return config
