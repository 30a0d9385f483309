"""Small parameters share the optimizer's arrays on JAX, and nothing outside can tell."""

import numpy as np
import pytest

from commands import CHECKOUT, assert_same, toy, train
from slopes import slopes_bench
from twinstep.contracts.tensors import Lazy
from twinstep_jax import bundles
from twinstep_jax.bundles import FEWEST_PARAMETERS, MOST_NUMBERS

SHAPES = {f"w{n}": shape for n, shape in enumerate([(), (3,), (2, 5), (1,)] * 6)}
SHAPES["large"] = (2, MOST_NUMBERS)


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
    deep = toy(f"model.depth={FEWEST_PARAMETERS // 2 + 2}", experiment="toy_gan")
    whole = train(tmp_path / "whole", *deep, "backend=jax")
    matrices = [n for n, a in whole.weights().items() if a.ndim == 2 and a.size <= MOST_NUMBERS]
    assert sum(n.startswith("blocks.") and ".0." not in n for n in matrices) >= FEWEST_PARAMETERS
    train(tmp_path / "broken", *deep, "backend=jax", "run.stop_at=7")
    assert_same(train(tmp_path / "broken", *deep, "backend=jax"), whole)
    two = "backend={devices:2,processes:2}"
    train(tmp_path / "mixed", *deep, "backend=jax", two, "run.stop_at=7")
    assert_same(train(tmp_path / "mixed", *deep, "backend=lightning"), whole, 1e-4)


@pytest.mark.system
def test_a_lightning_modules_bundles_go_on_under_lightning(tmp_path):
    module = [
        f"--config-dir={CHECKOUT / 'tests/benchmarks/project'}",
        "model._target_=transformer_lightning.Transformer",
        *("+model.width=8", "+model.depth=2", "+model.batch_size=2", "schedule.steps=6"),
        *("optimizer=sgd", "optimizer.lr=0.3", "optimizer.momentum=0.9"),
    ]
    whole = train(tmp_path / "whole", *module, "backend=lightning")
    assert sum(each.ndim == 1 for each in whole.weights().values()) >= FEWEST_PARAMETERS
    train(tmp_path / "mixed", *module, "backend=jax", "run.stop_at=3")
    assert_same(train(tmp_path / "mixed", *module, "backend=lightning"), whole, 1e-4)
