"""Reads and writes `metrics.jsonl`, which has one flat object on each line."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from twinstep import terminal
from twinstep.host import files

Row = dict[str, Any]


def jsonable(metrics: Mapping[str, float]) -> Row:
    """Replaces values that are not finite by None, since JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


def read_rows(path: Path) -> Iterator[Row]:
    """Yields the logged rows, and skips a line that a kill has cut short."""
    if not path.exists():
        return
    with path.open("rb") as lines:
        for line in lines:
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if isinstance(row, dict) and isinstance(row.get("step"), int):
                yield row


def warn_of_lost_rows(path: Path, logged_until: int) -> None:
    """Warns if the file ends before a step that is known to have been logged."""
    if (last := max((row["step"] for row in read_rows(path)), default=0)) < logged_until:
        terminal.warn(
            f"{terminal.pasteable(path)} has been cut short. The curves lack steps {last + 1} to "
            f"{logged_until}, which are lost. The weights are not affected."
        )


class MetricsLog:
    def __init__(self, path: Path, start: int) -> None:
        """Drops what came after step `start`, which the run is about to do again."""
        self._path = path
        self.latest: Row = {}
        self.last_step = 0
        self.evaluations: dict[int, Row] = {}
        partial = path.with_name(f".{path.name}.partial")
        with partial.open("w") as kept:
            for row in read_rows(path):
                if row["step"] <= start:
                    kept.write(json.dumps(row) + "\n")
                    self._note(row)
        files.sync(partial)
        partial.replace(path)
        self._file = path.open("ab", buffering=0)

    def append(self, row: Row) -> None:
        self._file.write(json.dumps(row).encode() + b"\n")
        self._note(row)

    def sync(self) -> None:
        files.sync(self._path)

    def close(self) -> None:
        self._file.close()

    def _note(self, row: Row) -> None:
        metrics = {name: value for name, value in row.items() if name != "step"}
        self.latest |= metrics
        self.last_step = row["step"]
        if any(name.startswith(("eval", "test")) for name in metrics):
            self.evaluations[row["step"]] = self.evaluations.get(row["step"], {}) | metrics
