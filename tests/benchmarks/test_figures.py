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


def test_a_slow_contest_uses_all_of_its_few_pairs(contest):
    times = iter([2.9, 3.0, 3.0, 3.5])
    figure = contest("any", lambda: next(times), lambda: 1.0, fewest=4)
    # Student's t for three degrees of freedom, times the mean's standard error
    assert (figure.ratio, figure.half_width) == pytest.approx((3.1, 5.841 * 0.1354), rel=1e-3)
