"""MERLOT Reserve across backends, devices and interruptions, and how well it learns."""

import os

import numpy as np
import pytest

from commands import assert_same, train

START = "+experiment=merlot_reserve", "log.every=1", "dataset.include=[*/00.webm]"
SHORT = *START, "schedule.batch_size=4", "run.stop_at=20"
# One group spans both devices. Under a large ε, weights compare as tightly as gradients do.
GATHERED = *START, "schedule={steps:10,batch_size:4}", "model.span_group_size=4", "optimizer.eps=1"


@pytest.mark.system
def test_both_backends_give_one_curve(trained):
    jax, lightning = (trained(*SHORT, f"backend={each}") for each in ("jax", "lightning"))
    np.testing.assert_allclose(lightning.curve()[0], jax.curve()[0], rtol=1e-5)
    np.testing.assert_allclose(lightning.curve(), jax.curve(), rtol=5e-3)


@pytest.mark.system
def test_two_sharded_devices_match_one(backend, trained, tmp_path):
    alone = trained(*GATHERED, "backend=lightning")
    layout = f"backend={backend}", "backend={devices:2,sharding:fsdp}"
    assert_same(train(tmp_path / "run", *GATHERED, *layout), alone, 1e-4)


@pytest.mark.system
def test_resuming_is_exact(backend, trained, tmp_path):
    train(tmp_path / "run", *SHORT, f"backend={backend}", "run.stop_at=7")
    resumed = train(tmp_path / "run", *SHORT, f"backend={backend}")
    assert_same(resumed, trained(*SHORT, f"backend={backend}"))


@pytest.mark.learn
def test_the_small_preset_names_what_it_sees_and_hears(tmp_path):
    metrics = train(tmp_path / "run", "+experiment=merlot_reserve").summary["metrics"]
    for name in ("imgs_to_audio", "text_to_audio", "text2audio", "audio2text"):
        assert metrics[f"eval/{name}_accuracy"] >= 4 * metrics[f"eval/{name}_chance"]


@pytest.mark.learn
@pytest.mark.skipif("TWINSTEP_GRID" not in os.environ, reason="TWINSTEP_GRID names no folder")
def test_hidden_words_of_grid_are_picked_by_ear(tmp_path):
    root = f"dataset.root={os.path.abspath(os.environ['TWINSTEP_GRID'])}"  # noqa: PTH100
    metrics = train(tmp_path / "run", "+experiment=merlot_reserve_grid", root).summary["metrics"]
    assert metrics["eval/audio2text_chance"] == 1 / 50
    assert metrics["eval/audio2text_accuracy"] >= 0.3
    assert metrics["eval/audio2text_accuracy_silenced"] <= metrics["eval/audio2text_accuracy"] - 0.1
