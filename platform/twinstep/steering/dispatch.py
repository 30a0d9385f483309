"""Builds a run's callbacks on rank 0, and tells them of its events."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from twinstep import terminal
from twinstep.config.schema import Config
from twinstep.contracts.callbacks import Controller, Observer
from twinstep.contracts.events import Decision, Ended, Evaluated, Started, Stepped
from twinstep.contracts.outputs import Totals
from twinstep.contracts.seeding import seeded
from twinstep.contracts.step import StepPlan
from twinstep.errors import UsageError, suggest
from twinstep.schedule.timeline import Timeline
from twinstep.steering.controllers import built_in
from twinstep.steering.saved_state import SavedState

Proposal = tuple[str, Decision]
"""Holds a decision, after the key of the controller that has made it."""


class Callbacks:
    def __init__(
        self,
        config: Config,
        timeline: Timeline,
        summarise: Callable[[dict[str, float], str], dict[str, float]],
        from_test_split: Callable[[str], bool],
    ) -> None:
        with seeded(config.seed):
            built = {f"callbacks.{name}": each.build() for name, each in config.callbacks.items()}
        for key, each in built.items():
            _check_kind(key, each, key.removeprefix("callbacks.") in config.controllers)
        self._functions = [each for each in built.values() if not isinstance(each, Observer)]
        self._observers = {key: each for key, each in built.items() if isinstance(each, Observer)}
        self._observers |= built_in(config, timeline)
        self._timeline, self._summarise = timeline, summarise
        self._from_test_split = from_test_split
        self._states: dict[str, SavedState] = {}
        self._proposals: list[Proposal] = []

    def start(self, step: int, folder: Path, saved: Mapping[str, Mapping[str, str]]) -> None:
        """Starts each callback, and then restores it, since `on_start` may set its first state."""
        for key, each in self._observers.items():
            each.on_start(Started(step, self._timeline.steps, folder))
            self._states[key] = SavedState(key, each)
            if key in saved and saved[key]["class"] == type(each).__qualname__:
                self._states[key].load(saved[key]["state"])
        self.snapshot()  # State that cannot be saved is refused before the first step.

    def snapshot(self) -> dict[str, dict[str, str]]:
        return {
            key: {"class": type(self._observers[key]).__qualname__, "state": state.dumped()}
            for key, state in self._states.items()
        }

    def decide_each_step(self, phase: str) -> bool:
        return any(_decides_each_step(each, phase) for each in self._observers.values())

    def stepped(self, plan: StepPlan, totals: Totals) -> None:
        if not (self._functions or self._observers):
            return
        shown = {name: pair for name, pair in totals.items() if not name.startswith("_")}
        means = {name: total / count for name, (total, count) in shown.items() if count}
        for function in self._functions:
            function(plan.step + 1, means)
        if not self._observers:
            return
        unmeasured = dict.fromkeys(shown.keys() - means.keys(), math.nan)
        found = unmeasured | self._summarise(dict(means), "train")
        for key, each in self._observers.items():
            metrics = _Metrics(key, {f"train/{name}": float(v) for name, v in found.items()})
            answer = each.on_step(Stepped(plan.step + 1, plan.phase.name, metrics, {**plan.knobs}))
            self._note(key, answer, may_decide=_decides_each_step(each, plan.phase.name))

    def evaluated(self, step: int, row: Mapping[str, float | None]) -> None:
        plan = self._timeline.at(step - 1)
        for key, each in self._observers.items():
            may_decide = isinstance(each, Controller)
            hidden = {name for name in row if may_decide and self._from_test_split(name)}
            found = {n: math.nan if v is None else v for n, v in row.items() if n not in hidden}
            event = Evaluated(step, plan.phase.name, _Metrics(key, found, hidden), {**plan.knobs})
            self._note(key, each.on_evaluation(event), may_decide)

    def ended(self, event: Ended) -> None:
        for key, each in self._observers.items():
            try:
                each.on_end(event)
            except Exception as error:
                if event.status != "failed":
                    raise
                terminal.warn(f"{key} failed too, in on_end: {error!r}")

    def take_proposals(self) -> list[Proposal]:
        taken, self._proposals = self._proposals, []
        return taken

    def _note(self, key: str, answer: object, may_decide: bool) -> None:
        answers = answer if isinstance(answer, list | tuple) else [answer]
        for each in (each for each in answers if each is not None):
            if not isinstance(each, Decision):
                raise UsageError(
                    f"{key} returned {each!r}, which is not a decision. Return Stop(…), "
                    "EndPhase(…) or ScaleKnob(…) from twinstep.callbacks, or None."
                )
            if not may_decide:
                raise UsageError(
                    f"{key} returned {each}, but may not decide here. It must derive from "
                    "Controller, and for on_step its decides_each_step must be true."
                )
            self._proposals.append((key, each))


class _NoSuchMetric(UsageError, KeyError):
    __str__ = Exception.__str__  # KeyError would put the message in quotes.


class _Metrics(dict[str, float]):
    """Explains a name that is missing."""

    def __init__(self, key: str, values: Mapping[str, float], hidden: Any = ()) -> None:
        super().__init__(values)
        self._key, self._hidden = key, hidden

    def __missing__(self, name: str) -> float:
        if name in self._hidden:
            raise _NoSuchMetric(f"{self._key} may not decide by {name}: it is of the test split.")
        hint = suggest(str(name), self)
        if all(each.startswith("train/") for each in self):
            hint += " A step's metrics hold nothing from a LightningModule's self.log."
        raise _NoSuchMetric(f"{self._key} needs {name}, which is not a metric here. {hint}")

    def __reduce__(self) -> Any:
        """Is saved as a plain dictionary, if a callback keeps it."""
        return dict, (dict(self),)


def _decides_each_step(callback: Observer, phase: str) -> bool:
    return isinstance(callback, Controller) and callback.decides_each_step(phase)


def _check_kind(key: str, callback: object, known_as_controller: bool) -> None:
    if isinstance(callback, Controller) and not known_as_controller:
        raise UsageError(
            f"{key} builds a Controller, so its _target_ must be that class itself. Its settings "
            "would otherwise not be known as training settings."
        )
    if not isinstance(callback, Observer) and not callable(callback):
        raise UsageError(
            f"{key} is not a callback. Derive it from Observer or Controller in "
            "twinstep.callbacks, or give it __call__(step, metrics)."
        )
