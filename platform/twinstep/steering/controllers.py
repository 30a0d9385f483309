"""Implements `early_stop`, `plateau` and `until` as controllers."""

from dataclasses import dataclass

from twinstep import terminal
from twinstep.config.schema import Config
from twinstep.config.steering import PatienceConfig, PlateauConfig, UntilConfig
from twinstep.contracts.callbacks import Controller
from twinstep.contracts.events import Ended, EndPhase, Evaluated, Measured, ScaleKnob, Stepped, Stop
from twinstep.errors import suggest
from twinstep.schedule.timeline import Timeline


def built_in(config: Config, timeline: Timeline) -> dict[str, Controller]:
    """Returns the controllers that a config turns on, by the key of their settings."""
    found: dict[str, Controller] = {
        f"schedule.phases.{name}.until": Until(name, phase.until)
        for name, phase in config.schedule.phases.items()
        if phase.until
    }
    if config.plateau.metric:
        found["plateau"] = Plateau(config.plateau, timeline)
    if config.early_stop.metric:
        found["early_stop"] = EarlyStop(config.early_stop, timeline)
    return found


def is_counted(settings: PatienceConfig, timeline: Timeline, step: int) -> bool:
    """Says whether the evaluation at `step` is one that `after` and `phases` let count."""
    in_phase = not settings.phases or timeline.at(step - 1).phase.name in settings.phases
    return in_phase and not (settings.after and step <= timeline.in_steps(settings.after))


class _Patient(Controller):
    """Counts the evaluations in a row that brought no improvement."""

    def __init__(self, settings: PatienceConfig, timeline: Timeline) -> None:
        assert settings.goal
        self._settings, self._goal, self._timeline = settings, settings.goal, timeline
        self._best: float | None = None
        self._waited = 0

    def state_dict(self) -> dict:
        return {"goal": str(self._goal), "best": self._best, "waited": self._waited}

    def load_state_dict(self, state: dict) -> None:
        if state["goal"] == str(self._goal):  # `run.accept_changes` may have let it change.
            self._best, self._waited = state["best"], state["waited"]

    def _complaint(self, event: Evaluated) -> str | None:
        """Takes note of an evaluation. Once patience has run out, says so."""
        if not is_counted(self._settings, self._timeline, event.step):
            return None
        value, margin = event.metrics[self._goal.metric], self._settings.min_delta
        self._waited += 1
        if self._goal.improves(value, self._best, margin):
            self._best, self._waited = value, 0
        if self._waited < self._settings.patience:
            return None
        lack = "been finite" if self._best is None else f"improved on {self._best:.6g}"
        lack += f" by more than {margin:g}" if margin and self._best is not None else ""
        times = f"{self._waited} evaluation{'s' * (self._waited > 1)}"
        return f"{self._goal.metric} has not {lack} in {times}."


class EarlyStop(_Patient):
    def on_evaluation(self, event: Evaluated) -> Stop | None:
        complaint = self._complaint(event)
        return Stop(complaint) if complaint else None


class Plateau(_Patient):
    _settings: PlateauConfig

    def on_evaluation(self, event: Evaluated) -> ScaleKnob | None:
        if not (complaint := self._complaint(event)):
            return None
        self._waited, knob, floor = 0, self._settings.knob, self._settings.floor
        coming = abs(self._timeline.at(event.step).knobs[knob])
        if coming <= floor * (1 + 1e-9):
            return None
        return ScaleKnob(knob, max(self._settings.factor, floor / coming), complaint)


@dataclass
class Until(Controller):
    phase: str
    settings: UntilConfig
    is_waiting: bool = False

    def decides_each_step(self, phase: str) -> bool:
        return phase == self.phase and self.settings.is_of_steps

    def on_step(self, event: Stepped) -> EndPhase | None:
        metric = self.settings.metric
        if event.phase == self.phase:
            self.is_waiting = True
            return self._decide(event) if self.settings.is_of_steps else None
        if event.step == 1 and self.settings.is_of_steps and metric not in event.metrics:
            terminal.warn(
                f"The phase {self.phase} will fail unless its steps give {metric}, which the "
                f"first step does not. {suggest(metric, event.metrics)}"
            )
        self._give_up()
        return None

    def on_evaluation(self, event: Evaluated) -> EndPhase | None:
        applies = event.phase == self.phase and not self.settings.is_of_steps
        return self._decide(event) if applies else None

    def on_end(self, event: Ended) -> None:
        if event.status == "finished":
            self._give_up()

    def _decide(self, event: Measured) -> EndPhase | None:
        if not self.settings.is_reached(value := event.metrics[self.settings.metric]):
            return None
        self.is_waiting = False
        return EndPhase(f"It has reached {self.settings}, with {value:.6g}.")

    def _give_up(self) -> None:
        if self.is_waiting:
            self.is_waiting = False
            terminal.warn(f"The phase {self.phase} ended without reaching {self.settings}.")
