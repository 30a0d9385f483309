"""Infinity across backends, devices and interruptions, and how well it learns."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from commands import BACKENDS, assert_same, train
from infinity_runs import TOKENIZER, tiny
from twinstep.config.composer import Composer
from twinstep.data.batches import Share, TrainBatches
from twinstep.data.plain import as_dataset
from twinstep.model.plain import as_definition

SHARDED = "backend={devices:2,sharding:fsdp,microbatches:2,activation_checkpointing:true}"
# Runs stop short of their evaluation where that would only add programs to compile.
EARLY = "run.stop_at=8"
GAN = (
    *TOKENIZER,
    "model={critic_width:2,sizes:[[24,2]]}",
    "model.tokenizer={encoder_mult:[1,1,1,1],decoder_mult:[1,1,1,1]}",
    "dataset.image_size=24",
    "+optimizer.updates.critic={parameters:[critic],method:criticise,eps:1e-4}",
    "optimizer.eps=1e-4",
    "run.stop_at=3",
)


@pytest.fixture
def arguments(trained):
    return tiny(trained(*TOKENIZER).path)


def shapes_seen(arguments, steps):
    config = Composer().config(list(arguments))
    data = as_definition(config.model).prepare_data(as_dataset(config.dataset).open())
    share = Share(config.schedule.batch_size)
    batches = TrainBatches(data.train, lambda batch, draws: batch, share, config.seed, steps)
    return [batches[step]["image"].shape for step in range(steps)]


@pytest.mark.system
def test_the_backends_give_one_curve(arguments, trained):
    jax, lightning = (trained(*arguments, f"backend={each}", EARLY).curve() for each in BACKENDS)
    np.testing.assert_allclose(jax[0], lightning[0], rtol=1e-4)
    np.testing.assert_allclose(jax, lightning, rtol=5e-3)


@pytest.mark.system
def test_two_sharded_devices_with_accumulation_match_one(backend, arguments, trained, tmp_path):
    arguments = *arguments, f"backend={backend}", *[EARLY] * (backend == "jax")
    sharded = train(tmp_path / "run", *arguments, SHARDED, "eval.batch_size=4")
    assert (sharded.weights("ema")["head.weight"] != sharded.weights()["head.weight"]).any()
    assert_same(sharded, trained(*arguments), 1e-5)


@pytest.mark.system
def test_resuming_is_exact_with_mixed_aspect_ratios(backend, arguments, trained, tmp_path):
    shapes = shapes_seen(arguments, 8)
    assert len(set(shapes[:3])) == len(set(shapes[3:])) == 2
    arguments = *arguments, f"backend={backend}"
    train(tmp_path / "run", *arguments, "run.stop_at=3")
    assert_same(train(tmp_path / "run", *arguments, EARLY), trained(*arguments, EARLY))


@pytest.mark.system
def test_the_tokenizers_two_updates_agree_on_any_backend_and_layout(trained, tmp_path):
    expected = trained(*GAN)
    sharded = train(tmp_path / "run", *GAN, "backend={devices:2,sharding:fsdp}")
    for run in (sharded, trained(*GAN, "backend=jax")):
        for name in ("loss", "aux", "adversarial", "grad_norm", "critic_loss", "critic_grad_norm"):
            found, wanted = (each.curve(f"train/{name}") for each in (run, expected))
            assert len(found) == 3
            np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-5, err_msg=name)


@pytest.mark.learn
def test_the_twemoji_preset_learns_bits_captions_and_colours(tmp_path, twinstep):
    run = train(tmp_path / "run", "+experiment=infinity_twemoji")
    metrics = run.summary["metrics"]
    assert metrics["eval/bit_accuracy"] >= metrics["eval/commonest_bit_accuracy"] + 0.05
    assert metrics["eval/caption_gain"] >= 3 * metrics["eval/caption_gain_error"]
    twinstep("predict", run.path, "red heart", "green heart", "blue heart", "-o", "hearts")
    for channel in range(3):
        pictures = [
            np.asarray(Image.open(each)) for each in tmp_path.glob(f"hearts/00{channel + 1}-*")
        ]
        strongest = np.mean(pictures, (1, 2)).argmax(1)
        assert len(strongest) == 16 and (strongest == channel).sum() >= 12


@pytest.mark.learn
@pytest.mark.skipif(not Path("/usr/share/tuxpaint/stamps").is_dir(), reason="needs Tux Paint")
def test_the_stamps_train_in_several_buckets_with_flan_t5(tmp_path, twinstep):
    run = train(tmp_path / "run", "+experiment=infinity_stamps")
    assert len(set(shapes_seen(["+experiment=infinity_stamps"], run.step))) >= 3
    assert run.summary["metrics"]["eval/loss"] < 0.68
    twinstep("predict", run.path, "a red apple", "-o", "apple.png", "model.sampling.ratio=2")
    assert Image.open(tmp_path / "apple.png").size == (20, 40)
