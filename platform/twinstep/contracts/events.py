"""Defines the events that callbacks get, and the decisions that controllers return."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Ending = Literal["finished", "stopped", "interrupted", "failed"]


@dataclass(frozen=True)
class Started:
    """Says that an attempt begins. A run that is continued has several."""

    step: int
    """Counts the steps that earlier attempts have made."""
    steps: int
    """Gives the length of the run, as it is known so far."""
    folder: Path
    """Names the run's folder."""


@dataclass(frozen=True)
class Measured:
    step: int
    """Counts the completed steps."""
    phase: str
    """Names the phase of the last of those steps."""
    metrics: Mapping[str, float]
    """Holds the metrics, named as in `metrics.jsonl`. They may be NaN."""
    knobs: Mapping[str, float]
    """Holds the knobs of that step. `lr` is the rate itself."""


@dataclass(frozen=True)
class Stepped(Measured):
    """Gives the `train/` metrics of one step, over the whole batch."""


@dataclass(frozen=True)
class Evaluated(Measured):
    """Gives the metrics of an evaluation. A quick evaluation is no event."""


@dataclass(frozen=True)
class Ended:
    """Says that an attempt is over. One that is killed ends without this event."""

    step: int
    """Counts the completed steps."""
    status: Ending
    """Is `finished`, `stopped` (by `run.stop_at`), `interrupted` (by a signal) or `failed`."""


@dataclass(frozen=True)
class Stop:
    """Ends the run at this step, as `finished`."""

    reason: str = ""
    """Says why, in the log and the summary."""


@dataclass(frozen=True)
class EndPhase:
    """Ends the present phase at this step. If it is the last one, the run ends."""

    reason: str = ""
    """Says why, in the log and the summary."""


@dataclass(frozen=True)
class ScaleKnob:
    """Multiplies a knob from the next step on, on top of its schedule."""

    knob: str
    """Names the knob, such as `lr`."""
    factor: float
    """Gives the multiplier, which is finite and not negative."""
    reason: str = ""
    """Says why, in the log and the summary."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "factor", float(self.factor))
        if not 0 <= self.factor < math.inf:
            raise ValueError(f"ScaleKnob's factor is {self.factor}. It must be finite and ≥ 0.")


Decision = Stop | EndPhase | ScaleKnob
"""Annotates one decision."""
Decisions = Decision | list[Decision] | None
"""Annotates what a `Controller` returns: a decision, a list of them, or None."""
