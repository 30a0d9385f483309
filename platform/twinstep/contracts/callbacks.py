"""Defines the code that a run calls as it goes: callbacks, evaluators and trackers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol


class Callback(Protocol):
    """Gets called after every step, as an entry of `callbacks` in the config.

    It runs on rank 0, up to two steps behind the device.
    """

    def __call__(self, step: int, metrics: dict[str, float], /) -> object:
        """Receives the number of completed steps, and the last step's metrics."""


class Evaluator(Protocol):
    """Computes metrics or pictures during an evaluation, as an entry of `eval.evaluators`.

    Every rank calls it, once for the raw weights and once for the EMA, if there is one.
    """

    def __call__(self, evaluation: Any, /) -> Mapping[str, Any]:
        """Takes an `Evaluation`. Returns numbers, and uint8 pictures (height, width, 1 or 3)."""


class Tracker(Protocol):
    """Copies a run's results to a dashboard. One background thread calls all its methods."""

    def open(self) -> None: ...

    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def picture(self, step: int, name: str, path: Path) -> None: ...

    def close(self, status: str, metrics: Mapping[str, float | None]) -> None:
        """Ends the record. `status` is `finished`, `stopped`, `interrupted` or `failed`."""
