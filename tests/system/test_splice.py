"""Splice models across backends, devices and interruptions, and how well they learn."""

import json

import numpy as np
import pytest

from commands import assert_same, train

START = "+experiment=splice", "log.every=1", "eval={samples:101,quick_every:null}"
CNN = *START, "run.stop_at=20"
HYBRID = (
    *START,
    "model=splice_hybrid",
    "model={width:8,context:20,blocks:2,perceiver:true,kernel_sizes:[3],dilations:[2]}",
    "dataset.window=40",
    "schedule.steps=10",
)


@pytest.fixture(autouse=True)
def _scratch_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.mark.system
def test_one_curve_on_any_backend_and_layout(backend, trained, tmp_path):
    reference, alone = (trained(*CNN, f"backend={each}") for each in ("jax", backend))
    layout = "backend={devices:2,processes:2,sharding:fsdp}"
    sharded = train(tmp_path / "run", *CNN, f"backend={backend}", layout)
    for run in (alone, sharded):
        np.testing.assert_allclose(run.curve()[0], reference.curve()[0], rtol=1e-5)
        np.testing.assert_allclose(run.curve(), reference.curve(), rtol=5e-3)
        for name, expected in reference.weights().items():
            if name.endswith("running_var"):
                np.testing.assert_allclose(run.weights()[name], expected, rtol=5e-3)


@pytest.mark.system
def test_resuming_is_exact_with_dropout_statistics_and_drawn_background(backend, trained, tmp_path):
    arguments = *HYBRID, f"backend={backend}"
    train(tmp_path / "run", *arguments, "run.stop_at=4")
    assert_same(train(tmp_path / "run", *arguments), trained(*arguments))


@pytest.mark.system
def test_scores_are_pooled_over_ranks(trained, twinstep, tmp_path):
    run = trained(*HYBRID, "backend=lightning")
    twinstep(
        "eval", run.path, "backend={devices:2,sharding:fsdp}", "eval.batch_size=6", "-o", "out"
    )
    (found,) = json.loads((tmp_path / "out/results.json").read_text())
    expected = {key: each for key, each in run.summary["metrics"].items() if key[:5] == "eval/"}
    assert "eval/donor_1_accuracy" in expected
    assert found["metrics"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.learn
def test_the_fly_preset_reaches_its_targets_on_the_last_megabase(tmp_path):
    metrics = train(tmp_path / "run", "+experiment=splice_fly").summary["metrics"]
    assert (metrics["eval/donor_num_true"], metrics["eval/acceptor_num_true"]) == (357, 372)
    assert metrics["eval/donor_1_accuracy"] >= 0.70
    assert metrics["eval/acceptor_1_accuracy"] >= 0.60
