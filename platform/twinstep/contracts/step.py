"""What the schedule asks of one step."""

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
    """What one step does."""

    step: int
    phase: Phase
    knobs: dict[str, float]
    last: bool = True
    """Whether no training follows."""
