"""Provides callbacks with typed events and saved state, and the decisions that steer a run."""

from twinstep.contracts.callbacks import Controller, Observer
from twinstep.contracts.events import (
    Decision,
    Decisions,
    Ended,
    EndPhase,
    Evaluated,
    ScaleKnob,
    Started,
    Stepped,
    Stop,
)

__all__ = [
    "Controller",
    "Decision",
    "Decisions",
    "EndPhase",
    "Ended",
    "Evaluated",
    "Observer",
    "ScaleKnob",
    "Started",
    "Stepped",
    "Stop",
]
