"""Compares a twin with its original's numbers, through a backend's real trainer."""

import dataclasses
import functools
import json
import os
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from twinstep.config.schema import Config
from twinstep.config.validation import from_dict
from twinstep.contracts.backend import read_state
from twinstep.contracts.tensors import Lazy, with_prefix
from twinstep.experiment.stages import Experiment
from twinstep.training.totals import means


class Reference:
    def __init__(self, system):
        default = Path(__file__).parents[1] / "reference"
        self.folder = Path(os.environ.get("TWINSTEP_REFERENCE_DIR", default)) / system
        self.json = json.loads((self.folder / "case.json").read_text())

    def tensors(self, name):
        return load_file(self.folder / f"{name}.safetensors")


def assert_close(found, expected, tolerance=1e-4, name=""):
    """|error| ≤ tolerance · (1 + |reference|)."""
    assert np.shape(found) == np.shape(expected), name
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance, err_msg=name)


def assert_near(found, expected, share=1e-4, floor=0.0, name=""):
    """Within a share of the reference's largest magnitude, or within `floor`."""
    assert np.shape(found) == np.shape(expected), name
    tolerance = max(share * np.abs(expected).max(), floor)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, err_msg=name)


def nudged(array, seed):
    """Each value moved to the float above or below it."""
    away = np.random.default_rng(seed).choice([-np.inf, np.inf], array.shape)
    return np.nextafter(array, away.astype(array.dtype))


def assert_passes_with_some_rounding(check, inputs, tries=50):
    """Calls `check` on `inputs`, and then on nudged copies until one passes.

    A run that passes through near-ties branches on how the CPU rounds. A right model has a branch
    that matches the reference tightly, and a wrong one has none.
    """
    failures = []
    for seed in range(tries):
        try:
            return check(nudged(inputs, seed) if seed else inputs)
        except AssertionError as failure:
            failures.append(failure)
    raise AssertionError(f"None of {tries} roundings matches.") from failures[0]


class Bench:
    """A trainer in this process, on given canonical weights. `config` is plain data."""

    def __init__(self, backend, facts, weights, **config):
        config = {"dataset": {"_target_": "twinstep.data.digits.Digits"}, **config}
        chosen = {"name": backend}
        if backend == "bridge":
            chosen = {"name": "jax", "bridge": True, "check_bridge": False}
        self.config = from_dict(Config, config | {"backend": chosen | {"accelerator": "cpu"}})
        experiment = Experiment(self.config)
        experiment.facts = facts
        self.timeline, self.trainer = experiment.timeline, experiment.trainer
        state = with_prefix("model", {name: Lazy.of(each) for name, each in weights.items()})
        state |= experiment.fixed_state()
        self.restart = functools.partial(self.trainer.load, experiment.optimization, state)
        """Goes back to the given weights, and keeps the compiled steps."""
        self.restart()

    def plan(self, step=0, **knobs):
        plan = self.timeline.at(step)
        return dataclasses.replace(plan, knobs=plan.knobs | knobs)

    def step(self, batch, step=0, **knobs):
        return means(self.trainer.step(weighted(batch), self.plan(step, **knobs))())

    def evaluate(self, batch, **knobs):
        return means(self.trainer.evaluate(weighted(batch), self.plan(**knobs))())

    def predict(self, method, batch, **knobs):
        return self.trainer.predict(method, weighted(batch), self.plan(**knobs))

    def state(self, folder):
        """Canonical arrays, named `model/…`, `ema/…` and `optimizer/SLOT/…`."""
        saving = self.trainer.save(folder)
        saving.wait()
        tensors = read_state(self.config.backend.name, folder, saving.layout)
        return {name: each.read() for name, each in tensors.items()}


def weighted(batch):
    return {"weight": np.ones(len(next(iter(batch.values()))), np.float32), **batch}
