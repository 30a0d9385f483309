"""Reads and writes a run folder's config and summary."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import yaml
from pydantic import ValidationError

from twinstep import terminal
from twinstep.errors import UsageError
from twinstep.host import files, formats, redaction
from twinstep.runs.state import RunState

SWEEPS, SWEEP_FILE = "sweeps", "sweep.json"
_DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


@dataclass(frozen=True)
class RunFolder:
    path: Path
    updating: ClassVar = threading.RLock()
    """Keeps the loop and the thread that saves from overwriting each other's changes."""

    def __str__(self) -> str:
        return terminal.pasteable(self.path)

    @property
    def summary_file(self) -> Path:
        return self.path / formats.SUMMARY

    @property
    def config_file(self) -> Path:
        return self.path / formats.CONFIG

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

    def state(self) -> RunState:
        try:
            return RunState.model_validate(formats.read_summary(self.path))
        except ValidationError as failure:
            error = failure.errors()[0]
        key = ".".join(map(str, error["loc"]))
        raise UsageError(f"{self.summary_file} is damaged: {key}: {error['msg']}.")

    def write_state(self, state: RunState) -> None:
        files.write_json(self.summary_file, fields := state.model_dump())
        if state.checkpoint:
            files.write_json(self.path / formats.SPARE_SUMMARY, fields)

    @contextlib.contextmanager
    def editing(self) -> Iterator[RunState]:
        """Yields the state, and writes it back. Only `lifecycle` may change the status."""
        with self.updating:
            yield (state := self.state())
            self.write_state(state)

    def stored_config(self) -> dict[str, Any]:
        return formats.read_config(self.path)

    def store_config(self, config: dict[str, Any]) -> None:
        text = yaml.dump(
            redaction.hidden(config), None, _DUMPER, sort_keys=False, allow_unicode=True
        )
        files.write_text(self.config_file, text)


def runs_of_sweep(folder: Path) -> list[RunFolder]:
    """Returns those of a sweep's runs that exist.

    If the whole root was moved or copied, the runs under the new root are preferred.
    """
    try:
        listed = [Path(each) for each in formats.read_versioned(folder / SWEEP_FILE)["runs"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{folder / SWEEP_FILE} is damaged: {error}") from None
    root = folder.resolve().parent.parent
    places = ([RunFolder(root.joinpath(*path.parts[-2:])), RunFolder(path)] for path in listed)
    found = (next((run for run in each if run.path.is_dir()), None) for each in places)
    return [run for run in found if run]
