"""The benchmarks' statistics, on made-up times."""

import importlib
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def contest(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    return importlib.import_module("contest").contest


@pytest.mark.parametrize(("true", "verdict"), [(1.0, "met"), (1.04, "missed"), (2.0, "missed")])
def test_a_small_difference_shows_through_drift_and_stalls(contest, true, verdict):
    rng, machine = np.random.default_rng(0), [1.0]

    def turn(seconds):
        machine[0] *= rng.lognormal(0, 0.02)
        return seconds * machine[0] * rng.lognormal(0, 0.03) * rng.choice([1, 5], p=[0.97, 0.03])

    figure = contest("step/any", lambda: turn(true), lambda: turn(1.0))
    assert figure.verdict == verdict
    assert abs(figure.ratio - true) < figure.half_width < abs(figure.ratio - 1.02) / 2
