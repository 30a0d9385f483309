"""Small parameters share the optimizer's arrays on JAX, and nothing outside can tell."""

import numpy as np
import pytest

from commands import assert_same, toy, train
from slopes import slopes_bench
from twinstep.contracts.tensors import Lazy
from twinstep_jax import bundles

SHAPES = {f"w{n}": shape for n, shape in enumerate([(), (3,), (2, 5), (1,)] * 6)}
SHAPES["large"] = (2, bundles.MOST_NUMBERS)


def drawn(seed, *leading):
    rng = np.random.default_rng(seed)
    return {n: rng.standard_normal((*leading, *shape), np.float32) for n, shape in SHAPES.items()}


def after_two_attempts(folder, rule):
    """One step is not finite, and `w1` has lost its state before the second attempt."""
    optimizer = rule | {"lr": 0.1, "weight_decay": 0.5, "ema": 0.5, "lr_scales": {"w5": 0.3}}
    bench = slopes_bench("jax", drawn(0), optimizer=optimizer | {"decay_min_axes": 0})
    for batch in (drawn(1, 1), drawn(2, 1) | {"w0": np.full(1, np.nan, "f4")}, drawn(3, 1)):
        bench.step(batch)
    state = bench.state(folder / "first")
    kept = {n: Lazy.of(a) for n, a in state.items() if "optimizer" not in n or n[-3:] != "/w1"}
    bench = slopes_bench("jax", drawn(0), optimizer=optimizer | {"decay_min_axes": 0})
    bench.trainer.load(bench.restart.args[0], kept)
    bench.step(drawn(4, 1))
    return bench.state(folder / "second"), list(bench.trainer._state.optimizer)


@pytest.mark.parametrize(
    "rule",
    [
        {"name": "adamw"},
        {"name": "adam_bf16", "decay_to": "initial"},
        {"name": "sgd", "momentum": 0.9, "decay_to": "initial"},
    ],
    ids=str,
)
def test_bundles_change_neither_updates_nor_checkpoints(rule, tmp_path, monkeypatch):
    found, held = after_two_attempts(tmp_path / "bundled", rule)
    alone = {"large", "w5"} | ({"w1"} if rule["name"] != "sgd" else set())
    assert sorted(map(len, held)) == [1] * len(alone) + [len(SHAPES) - len(alone)]

    monkeypatch.setattr(bundles, "MOST_NUMBERS", 0)
    expected, held = after_two_attempts(tmp_path / "apart", rule)
    assert len(held) == len(SHAPES) and found.keys() == expected.keys()
    for name, array in expected.items():
        assert (found[name].shape, found[name].dtype) == (array.shape, array.dtype)
        np.testing.assert_allclose(found[name].astype("f4"), array.astype("f4"), 1e-5, 1e-6)


@pytest.mark.system
def test_a_deep_model_resumes_exactly_and_agrees_with_lightning(tmp_path, monkeypatch):
    """Its phases freeze a block and start a second update, and one parameter has limits."""
    monkeypatch.setenv("XLA_FLAGS", "")  # Only then does XLA update the moments in place.
    # Each block but the frozen one has two matrices for a bundle.
    deep = toy(f"model.depth={bundles.FEWEST_PARAMETERS // 2 + 2}", experiment="toy_gan")
    whole = train(tmp_path / "whole", *deep, "backend=jax")
    train(tmp_path / "broken", *deep, "backend=jax", "run.stop_at=7")
    assert_same(train(tmp_path / "broken", *deep, "backend=jax"), whole)
    train(tmp_path / "mixed", *deep, "backend=jax", "run.stop_at=7")
    assert_same(train(tmp_path / "mixed", *deep, "backend=lightning"), whole, 1e-4)
