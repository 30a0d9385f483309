"""Training, prediction and refusals as a user meets them. Lightning needs no compiling."""

import shutil

import numpy as np
import pytest
from PIL import Image

from commands import Command, Run, train
from infinity_runs import TOKENIZER, pictures, tiny

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def tokenizer(trained):
    return trained(*TOKENIZER)


@pytest.fixture(scope="module")
def run(tokenizer, tmp_path_factory):
    """Its tokenizer's run is gone."""
    folder = tmp_path_factory.mktemp("infinity")
    copy = shutil.copytree(tokenizer.path, folder / "the-tokenizer")
    baselines = "+eval.evaluators={a:{_target_:%s.CommonestBits},b:{_target_:%s.CaptionGain}}"
    overrides = (
        baselines.replace("%s", "twinstep_zoo.infinity.baselines"),
        "eval.variants=[flipped]",
    )
    run = train(folder / "run", *tiny(copy, "backend=lightning", *overrides))
    shutil.rmtree(copy)
    return run


def test_the_export_holds_the_tokenizer_unchanged_and_names_no_run(run, tokenizer):
    for kind in ("model", "ema"):
        for name, expected in tokenizer.weights().items():
            np.testing.assert_array_equal(run.weights(kind)[f"tokenizer.{name}"], expected)
    assert "the-tokenizer" not in (run.path / "export/model.json").read_text()


def test_the_main_metrics_are_logged(run, tokenizer):
    assert run.main_metrics[0] == run.summary["metrics"]["eval/bit_accuracy"]
    assert tokenizer.main_metrics == [tokenizer.summary["metrics"]["eval/psnr"]]


def test_metrics_are_overall_and_by_scale_and_a_sheet_is_drawn(run):
    metrics = run.summary["metrics"]
    for prefix in ("train", "eval", "eval_ema", "eval_flipped"):
        for name in (
            f"{prefix}/{each}" for each in ("token_loss", "bit_accuracy", "token_accuracy")
        ):
            scales = [metrics[f"{name}_0{n}"] for n in (1, 2, 3)]
            assert (
                min(scales) <= metrics[name] <= max(scales) and metrics[f"{name}_tail"] == scales[2]
            )
    assert metrics["eval/examples"] == 6 and metrics["eval/loss"] != metrics["eval_flipped/loss"]
    assert (
        0.4 < metrics["eval/commonest_bit_accuracy"] <= 1 and metrics["eval/caption_gain_error"] > 0
    )
    assert Image.open(run.path / "media/10/eval_ema_samples.png").size == (2 * 68, 68)


def test_an_export_alone_draws_pictures_that_follow_from_prompt_and_seed(run, twinstep, tmp_path):
    predict = (
        "predict",
        shutil.copytree(run.path / "export", tmp_path / "export"),
        "backend=lightning",
    )
    twinstep(
        *predict, "a red apple", "-o", "apple.png", "model.sampling={count:1,ratio:0.5,size:12}"
    )
    twinstep(*predict, "a pear", "a red apple", "-o", "many", "model.sampling={ratio:0.5,size:12}")
    twinstep(*predict, "a red apple", "-o", "other.jpg", "seed=1")
    apple, same, another = (
        np.asarray(Image.open(tmp_path / name)).astype(int)
        for name in ("apple.png", "many/002-001.png", "many/002-002.png")
    )
    assert (
        apple.shape == (6, 12, 3)
        and np.abs(apple - same).max() <= 1 < np.abs(apple - another).max()
    )
    assert Image.open(tmp_path / "other.jpg").size == (2 * 68, 68)


@pytest.mark.parametrize(
    ("prompt", "output", "message"),
    [
        ("", "a.png", "A prompt is empty"),
        ("a b c d e f g", "a.png", "has 7 tokens, and the model reads at most 6"),
        ("a", "a.txt", "should end in one of: .png"),
    ],
)
def test_predict_refuses(prompt, output, message, run, twinstep, tmp_path):
    assert message in twinstep("predict", run.path, prompt, "-o", output, expect=2)
    assert not (tmp_path / output).exists()


def test_a_warm_start_at_another_size_takes_the_tokenizer_along(run, tmp_path):
    changes = (
        f"init_from={run.path}",
        "dataset.image_size=12",
        "optimizer.lr=0",
        "backend=lightning",
    )
    larger = train(tmp_path / "run", *tiny("null", *changes, "run.stop_at=1"))
    assert "train/bit_accuracy_04" in larger.summary["metrics"]
    for name, expected in run.weights("ema").items():
        np.testing.assert_array_equal(larger.weights()[name], expected)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.tokenizer_from=absent"], "absent does not exist. Train one with"),
        (["model.tokenizer_from=null"], "The model needs a trained tokenizer"),
        (["model.tokenizer.bits=5"], "add 'model.tokenizer={bits:4}'"),
    ],
)
def test_a_missing_or_unfit_tokenizer_is_refused(overrides, message, tokenizer, twinstep):
    output = twinstep(*tiny(tokenizer.path, "backend=lightning", *overrides), expect=2)
    assert message in " ".join(output.split()) and "Traceback" not in output


def test_the_tokenizer_trains_first_and_then_serves_other_runs(tmp_path):
    need = ",".join(f"'{each}'" for each in TOKENIZER[1:])
    for seed in (0, 1):
        overrides = (
            f"needs.tokenizer.overrides=['backend=lightning',{need}]",
            "backend=lightning",
            "run.stop_at=1",
        )
        Command(*tiny("needs://tokenizer", *overrides, f"seed={seed}"), cwd=tmp_path).wait()
    (tokenizer,) = map(Run, tmp_path.glob("runs/infinity_tokenizer/*/"))
    assert (tokenizer.summary["status"], len(tokenizer.summary["attempts"])) == ("finished", 1)
    assert len(list(tmp_path.glob("runs/infinity/*/export"))) == 2


def test_a_tokenizer_shows_what_it_makes_of_pictures(tokenizer, twinstep, tmp_path):
    twinstep(
        "predict", tokenizer.path, pictures() / "0.png", pictures() / "1.png", "-o", "both.png"
    )
    assert Image.open(tmp_path / "both.png").size == (2 * 68, 2 * 68)
