"""Keeps the decisions that a run has followed, and applies them to its timeline."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from twinstep.config.schema import Config
from twinstep.config.serialization import training_settings
from twinstep.contracts.events import Decision, EndPhase, ScaleKnob
from twinstep.errors import listing
from twinstep.runs.identity import short_hash
from twinstep.schedule.timeline import Timeline


@dataclass(frozen=True)
class Entry:
    step: int
    by: str
    """Gives the key of the controller's settings."""
    settings: str
    """Holds a hash of those settings."""
    phase: str
    action: Literal["stop", "end_phase", "scale"]
    reason: str
    knob: str = ""
    factor: float = 1.0
    span: float = 0.0
    """Holds the length that the curves of an ended phase were laid over."""

    def __str__(self) -> str:
        what = {
            "stop": "stops the run",
            "end_phase": f"ends the phase {self.phase}",
            "scale": f"multiplies {self.knob} by {self.factor:.4g}",
        }
        return f"{self.by} {what[self.action]} at step {self.step}. {self.reason}".strip()


class DecisionLog:
    """Is the same on all ranks. Checkpoints hold it, so a continued run keeps its course."""

    def __init__(self, config: Config, timeline: Timeline) -> None:
        self._timeline, self._settings = timeline, training_settings(config)
        self.entries: list[Entry] = []
        self.stop: Entry | None = None

    def entry_for(self, step: int, by: str, decision: Decision) -> Entry:
        phase = self._timeline.at(step - 1).phase
        entry = Entry(step, by, self._hash_of(by), phase.name, "stop", str(decision.reason))
        if isinstance(decision, ScaleKnob):
            self._timeline.check_knob(decision.knob, f"The knob {decision.knob} of {by}")
            return replace(entry, action="scale", knob=decision.knob, factor=decision.factor)
        if isinstance(decision, EndPhase):
            return replace(entry, action="end_phase", span=self._timeline.span(phase.name))
        return entry

    def follow(self, entry: Entry) -> Entry | None:
        """Applies a decision. Returns it as it was followed, or None if it changes nothing."""
        timeline, step = self._timeline, entry.step
        if self.stop or step >= timeline.steps:
            return None
        if entry.action == "scale":
            timeline.scale(entry.knob, entry.factor, step)
        elif entry.action == "end_phase" and timeline.at(step).phase.name != entry.phase:
            return None
        elif entry.action == "end_phase" and entry.phase != timeline.possible_phases[-1].name:
            timeline.end_phase(step)
        else:
            entry = self.stop = replace(entry, action="stop")
        self.entries.append(entry)
        return entry

    def restore(self, saved: Iterable[Mapping[str, Any]]) -> None:
        """Follows saved decisions again. A stop is lifted if its controller has been changed."""
        timeline, knobs = self._timeline, self._timeline.at(0).knobs
        for entry in (Entry(**each) for each in saved):
            is_lifted = entry.action == "stop" and entry.settings != self._hash_of(entry.by)
            ends = {each.name: each.end for each in timeline.phases}
            if entry.action == "end_phase" and ends.get(entry.phase) == entry.step:
                timeline.end_phase(entry.step, entry.span)  # An extension has kept its length.
                self.entries.append(entry)
            elif not is_lifted and (entry.action != "scale" or entry.knob in knobs):
                self.follow(entry)

    def snapshot(self) -> list[dict[str, Any]]:
        return [asdict(entry) for entry in self.entries]

    def spans(self) -> dict[str, tuple[int, int]]:
        """Returns the steps at which each phase starts and ends, as far as the run will get."""
        last = self.stop.step if self.stop else self._timeline.steps
        phases = self._timeline.phases
        return {p.name: (p.start, min(p.end, last)) for p in phases if p.start < last}

    def why_stopped(self) -> str | None:
        if not self.stop:
            return None
        unreached = [each.name for each in self._timeline.phases if each.start >= self.stop.step]
        return str(self.stop) + (f" It never began {listing(unreached)}." if unreached else "")

    def _hash_of(self, key: str) -> str:
        return short_hash({k: v for k, v in self._settings.items() if k.startswith(f"{key}.")})
