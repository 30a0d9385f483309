"""A run folder's config and summary."""

import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from twinstep import terminal
from twinstep.errors import UsageError
from twinstep.runs import files

SWEEPS, SWEEP_FILE = "sweeps", "sweep.json"
_updating = threading.RLock()


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def __str__(self) -> str:
        return terminal.pasteable(self.path)

    @property
    def summary_file(self) -> Path:
        return self.path / "summary.json"

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def export(self) -> Path:
        return self.path / "export"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    def exists(self) -> bool:
        return self.summary_file.is_file()

    def summary(self) -> dict[str, Any]:
        if not self.exists():
            raise UsageError(f"{self} is not a run folder: it has no summary.json.")
        try:
            return files.read_versioned(self.summary_file)
        except (OSError, ValueError) as error:
            raise UsageError(f"{self.summary_file} is damaged: {error}") from None

    def update(self, **changes: Any) -> None:
        with _updating:
            files.write_json(self.summary_file, self.summary() | changes)

    def stored_config(self) -> dict[str, Any]:
        """Plain data: nothing in it is interpolated, constructed or imported."""
        try:
            config = yaml.safe_load(self.config_file.read_bytes())
        except (OSError, yaml.YAMLError) as error:
            raise UsageError(f"{self.config_file} cannot be read: {error}") from None
        if not isinstance(config, dict):
            raise UsageError(f"{self.config_file} holds no config.")
        return config

    def store_config(self, config: dict[str, Any]) -> None:
        text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
        files.write_text(self.config_file, text)


def runs_of_sweep(folder: Path) -> list[RunFolder]:
    """Those that exist. A tree that was moved or copied as a whole has its own."""
    try:
        listed = [Path(each) for each in files.read_versioned(folder / SWEEP_FILE)["runs"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{folder / SWEEP_FILE} is damaged: {error}") from None
    root = folder.resolve().parent.parent
    places = ([RunFolder(root.joinpath(*path.parts[-2:])), RunFolder(path)] for path in listed)
    found = (next((run for run in each if run.path.is_dir()), None) for each in places)
    return [run for run in found if run]
