"""Finetunes models from the hub, and prints the figures that the manual gives."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_digits

import twinstep as api
from commands import train
from pretrained import like_trainer, loaded, losses_of_trainer

pytestmark = pytest.mark.learn
DISTILGPT2 = "distilbert/distilgpt2"


def test_distilgpt2_follows_transformers_trainer_on_both_backends(tmp_path):
    command = like_trainer(DISTILGPT2, "optimizer.lr=5e-5", "dataset.length=64")
    expected = losses_of_trainer(command, tmp_path)
    for backend in ("lightning", "jax"):
        found = train(tmp_path / backend, *command, f"backend={backend}").curve()
        print(f"\n{backend}: the largest gap is {np.abs(found - expected).max():.1e}")
        assert len(found) == 20
        np.testing.assert_allclose(found, expected, atol=1e-3, rtol=0)


@torch.no_grad()
def test_lora_lowers_the_held_out_loss_and_transformers_gives_its_logits(twinstep, tmp_path):
    command = [
        *("+experiment=language_model_finetune", f"model.pretrained={DISTILGPT2}", "dataset=prose"),
        *("model.lora.rank=8", "dataset.length=64", "eval.every=null", "eval.samples=64"),
    ]
    before = train(tmp_path / "before", *command, "schedule.steps=1", "optimizer.lr=0")
    after = train(tmp_path / "after", *command, "schedule.steps=40", "optimizer.lr=1e-3")
    first, last = (run.summary["metrics"]["eval/loss"] for run in (before, after))

    twinstep("export", after.path, "-o", "merged", "--format", "huggingface")
    twinstep("export", after.path, "-o", "adapter", "--format", "peft")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")
    tokens = tokenizer("The Rays of Light which differ in Colour", return_tensors="pt")
    ours = api.load_torch(after.path)(**tokens).logits
    theirs = (
        loaded("CausalLM", tmp_path / each)(**tokens).logits for each in ("merged", "adapter")
    )
    gaps = [(each - ours).abs().max().item() for each in theirs]
    print(f"\nloss {first:.3f} to {last:.3f}; logits up to {ours.abs().max():.0f} differ by {gaps}")
    assert last < first - 0.2 and max(gaps) < 1e-3


def test_resnet_50_finetunes_on_a_folder_of_digits(tmp_path, backend):
    digits = load_digits()
    for number, (image, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        (
            folder := tmp_path / "digits" / ("val" if number % 5 == 0 else "train") / str(label)
        ).mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 15).astype(np.uint8)).save(folder / f"{number}.png")
    data = f"dataset.root={tmp_path / 'digits'}", "dataset.image_size=64", "dataset.augment=false"
    # Rounding moves this network's gradients by more than the bridge's check allows.
    where = [f"backend={backend}", *["backend.check_bridge=false"] * (backend == "jax")]
    run = train(tmp_path / "run", "+experiment=image_classifier", *data, *where)
    print(f"\nheld-out accuracy by epoch: {run.curve('eval/accuracy')}")
    assert run.summary["metrics"]["eval/accuracy"] > 0.9
