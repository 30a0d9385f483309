"""Describes what the schedule asks of one step."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Phase:
    name: str
    start: int
    end: int
    freeze: tuple[str, ...]
    active: tuple[str, ...]


@dataclass(frozen=True)
class StepPlan:
    """Holds the phase and the knob values of one step."""

    step: int
    phase: Phase
    knobs: dict[str, float]
    last: bool = True
    """Says whether no training follows this step."""
