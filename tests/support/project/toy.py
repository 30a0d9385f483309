"""A tiny model and dataset that use everything the platform offers a model."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np

from twinstep import Data, Dataset, Definition, UsageError
from twinstep.datasets import Arrays, fingerprint
from twinstep.settings import OPERATIONAL, DataPath

FEATURES, TARGETS = 6, 5


@dataclass(frozen=True, kw_only=True)
class Points(Dataset):
    train: int = 96
    val: int = 101
    file: DataPath | None = None
    """Holds a number that is added to every target."""

    def check(self):
        if self.file and not Path(self.file).exists():
            raise UsageError(f"dataset.file={self.file} does not exist.")

    def open(self):
        rng = np.random.default_rng(0)
        x = rng.normal(size=(self.train + self.val, FEATURES)).astype(np.float32)
        y = np.tanh(x @ rng.normal(size=(FEATURES, TARGETS))).astype(np.float32)
        y += float(Path(self.file).read_text()) if self.file else 0
        columns = {"x": x, "y": y, "index": np.arange(len(x))}
        return Data(
            train=Arrays({name: each[: self.train] for name, each in columns.items()}),
            val=Arrays({name: each[self.train :] for name, each in columns.items()}),
            fingerprint=fingerprint(x, y),
        )


@dataclass(frozen=True, kw_only=True)
class Toy(Definition):
    width: int = 8
    hidden: int = 7
    """Divides among no number of devices."""
    depth: int = 2
    dropout: float = 0.0
    across_batch: bool = False
    """Batch normalisation and a contrastive term, which need the global batch."""
    poisoned: tuple[int, ...] = ()
    """Steps in which one example is NaN."""
    delay: Annotated[float, OPERATIONAL] = 0.0
    eval_delay: Annotated[float, OPERATIONAL] = 0.0
    fault: Annotated[str | None, OPERATIONAL] = None
    """What befalls the rank that reads the last row of step 6: `raise`, `memory` or `kill`."""
    note: str = ""

    knobs: ClassVar = {"contrast": 0.1}
    variants: ClassVar = ("all",)
    limits: ClassVar = {"gain": (0.0, 1.02)}

    def flax(self, facts, rngs):
        from toy_flax import Net

        return Net(self, rngs)

    def torch(self, facts):
        from toy_torch import Net

        return Net(self)

    def initial(self, name, shape, rng):
        if len(shape) > 1:
            return rng.standard_normal(shape, np.float32) / np.sqrt(shape[1])
        return np.full(shape, 0.1 if name.endswith("bias") else 1.0)

    def prepare(self, batch, draws, mode):
        time.sleep(self.delay if mode == "train" else self.eval_delay)
        share = 1.0 if mode == "all" else draws.uniform("share", 1)
        batch = batch | {"known": draws.uniform("known", TARGETS) < share}
        if mode == "train":
            last_row = draws.positions % 16 == 15
            if draws.step in self.poisoned:
                batch["x"] = np.where(last_row[:, None], np.nan, batch["x"])
            if draws.step == 6 and last_row.any():
                self._suffer()
        return batch

    def _suffer(self):
        if self.fault == "raise":
            raise ZeroDivisionError("planted in the last rank")
        if self.fault == "memory":
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        if self.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)


@dataclass(frozen=True)
class SignalAt:
    """A callback that signals its own process once a step's results are in."""

    step: int
    name: str = "SIGTERM"

    def __call__(self, step, metrics):
        if step == self.step:
            os.kill(os.getpid(), getattr(signal, self.name))
            time.sleep(0.05)


@dataclass(frozen=True)
class Dot:
    """An evaluator with a number and a picture."""

    def __call__(self, evaluation):
        batches = list(evaluation.outputs("guess"))
        guesses = np.concatenate([each["guess"] for each in batches])
        distinct = len({int(index) for each in batches for index in each["index"]})
        picture = np.zeros((4, 4, 3), np.uint8)
        return {"distinct": distinct, "mean_guess": guesses.mean(), "dot": picture}


@dataclass(frozen=True)
class SlowWhile:
    """A callback that holds training back for as long as a file exists."""

    file: str

    def __call__(self, step, metrics):
        time.sleep(0.8 * Path(self.file).exists())
