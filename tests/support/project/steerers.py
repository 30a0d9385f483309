"""Callbacks and evaluators, written as a user might write them."""

import json
import os
import random
import signal
import time
from dataclasses import dataclass
from pathlib import Path

from twinstep.callbacks import Controller, EndPhase, Observer, ScaleKnob, Stop


@dataclass
class Scripted:
    """An evaluator whose `error` is given for each evaluation, and which marks the run's end."""

    errors: list
    every: int = 2

    def __call__(self, evaluation):
        error = self.errors[min((evaluation.plan.step + 1) // self.every, len(self.errors)) - 1]
        return {"error": float(error)} | ({"at_end": 1} if evaluation.plan.last else {})


class Diary(Observer):
    """Writes down the events that the run has kept."""

    def on_start(self, event):
        self.folder, self.entries = event.folder, []

    def on_step(self, event):
        self.entries.append([event.step, event.phase, event.metrics["train/loss"]])

    def on_evaluation(self, event):
        self.entries.append([event.step, "evaluation", event.metrics["eval/loss"]])

    def on_end(self, event):
        (self.folder / "diary.json").write_text(json.dumps([event.status, *self.entries]))


class Gambler(Controller):
    """Keeps its state in a class attribute and a generator, and decides after single steps."""

    losses = []  # noqa: RUF012

    def __init__(self, stop=None):
        self.stop, self.rng = stop, random.Random(0)

    def on_step(self, event):
        self.losses.append(event.metrics["train/loss"])
        if len(self.losses) == self.stop:
            return [Stop("That is enough.")]
        if len(self.losses) == 7:
            return EndPhase()
        return ScaleKnob("contrast", self.rng.uniform(0.5, 2)) if event.step % 5 == 0 else None


@dataclass
class KillOnce(Observer):
    """Kills its process once at each moment, when the checkpoint of the moment's step is whole."""

    after_steps: tuple[int, ...] = ()
    in_evaluations: tuple[int, ...] = ()

    def on_start(self, event):
        self.folder = event.folder

    def on_step(self, event):
        if event.step in self.after_steps:
            self._kill(f"step-{event.step}")

    def on_evaluation(self, event):
        if event.step in self.in_evaluations:
            while not (self.folder / "checkpoints" / str(event.step)).exists():
                time.sleep(0.02)
            self._kill(f"evaluation-{event.step}")

    def _kill(self, moment):
        if not (mark := Path(f"{self.folder}.{moment}")).exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
