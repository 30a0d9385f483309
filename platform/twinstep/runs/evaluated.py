"""Keeps what `eval --split` measures in the run's folder, where training never looks."""

import json
import secrets
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from twinstep.errors import UsageError
from twinstep.host import files
from twinstep.runs.folder import RunFolder

_FOLDER = "evaluations"


def record_evaluation(run: RunFolder, record: dict[str, Any]) -> Path:
    """Writes a file of its own, so that several commands at once need no lock."""
    now = datetime.now(UTC)
    path = run.path / _FOLDER / f"{now:%Y%m%d-%H%M%S-%f}-{secrets.token_hex(2)}.json"
    path.parent.mkdir(exist_ok=True)
    files.write_json(path, {"time": now.isoformat(timespec="seconds"), **record})
    return path


def read_evaluations(run: RunFolder) -> list[dict[str, Any]]:
    """Returns a run's records, oldest first."""
    return [_read(path) for path in sorted((run.path / _FOLDER).glob("[0-9]*.json"))]


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} is damaged: {error}. Remove it.") from None
