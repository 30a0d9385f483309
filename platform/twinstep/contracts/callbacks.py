"""Defines the code that a run calls as it goes: callbacks, evaluators and trackers."""

from collections.abc import Mapping
from inspect import isroutine
from pathlib import Path
from typing import Any, Protocol

from twinstep.contracts.events import Decisions, Ended, Evaluated, Started, Stepped
from twinstep.errors import UsageError, suggest


class Callback(Protocol):
    """Gets called after every step, as an entry of `callbacks` in the config.

    It runs on rank 0, up to two steps behind the device. For more events, saved state and
    decisions, see `twinstep.callbacks`.
    """

    def __call__(self, step: int, metrics: dict[str, float], /) -> object:
        """Receives the number of completed steps, and the last step's metrics."""


class Observer:
    """Is told of a run's events, as an entry of `callbacks`. Override the methods that you need.

    It runs on rank 0. Attributes that change after `on_start` are saved with each checkpoint, if
    they are numbers, text, arrays or containers of those. To choose what is saved, define
    `state_dict()` and `load_state_dict(state)`.
    """

    def __init_subclass__(cls, **more: Any) -> None:
        super().__init_subclass__(**more)
        known = [name for name in vars(Observer) if name.startswith("on_")]
        for name in dir(cls):
            if name.startswith("on_") and name not in known and isroutine(getattr(cls, name)):
                raise UsageError(
                    f"{cls.__name__}.{name} would never be called. {suggest(name, known)}"
                )

    def on_start(self, event: Started) -> None:
        """Comes before an attempt's first step. The saved state is restored after it."""

    def on_step(self, event: Stepped) -> object:
        """Comes after each step, up to two steps behind the device."""

    def on_evaluation(self, event: Evaluated) -> object:
        """Comes once after each evaluation."""

    def on_end(self, event: Ended) -> None:
        """Comes after an attempt's last step, checkpoint and export."""


class Controller(Observer):
    """Is an `Observer` that steers the run, by returning decisions that all ranks then follow.

    Its settings are training settings, and it is never shown the test split's metrics.
    """

    def on_step(self, event: Stepped) -> Decisions:
        """Comes after each step. The next one waits for it, if `decides_each_step` says so."""
        return None

    def on_evaluation(self, event: Evaluated) -> Decisions:
        """Comes once after each evaluation. Its decisions hold from the next step on."""
        return None

    def decides_each_step(self, phase: str) -> bool:
        """Says whether `on_step` may decide in a phase. By default it may, if you override it."""
        return type(self).on_step is not Controller.on_step


class Evaluator(Protocol):
    """Computes metrics, pictures or texts during an evaluation, as an entry of `eval.evaluators`.

    Every rank calls it, once for the raw weights and once for the EMA, if there is one.
    """

    def __call__(self, evaluation: Any, /) -> Mapping[str, Any]:
        """Takes an `Evaluation`. Returns numbers, texts, and pictures.

        A picture is uint8, of shape (height, width, 1 or 3).
        """


class Tracker(Protocol):
    """Copies a run's results to a dashboard. One background thread calls all its methods."""

    def open(self) -> None: ...

    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def picture(self, step: int, name: str, path: Path) -> None: ...

    def text(self, step: int, name: str, path: Path) -> None: ...

    def close(self, status: str, metrics: Mapping[str, float | None]) -> None:
        """Ends the record. `status` is `finished`, `stopped`, `interrupted` or `failed`."""
