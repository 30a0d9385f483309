"""Torch models train on the JAX backend as they are, and give Lightning's losses."""

import numpy as np
import pytest

from commands import CHECKOUT, assert_same, toy, train

learn, system = pytest.mark.learn, pytest.mark.system
SHARDED = "backend.devices=2", "backend.sharding=fsdp"
OWN = "ResNet", "UNet", "Lstm", "Encoder"
OF_TRANSFORMERS = "GPT2", "Llama", "Bert", "ViT", "ConvNext", "Whisper"


def model(name, *overrides):
    if name == "tutorial":
        project = f"--config-dir={CHECKOUT / 'docs/tutorial'}", "+experiment=torch_spirals"
        return [*project, "schedule.steps=20", "log.every=1", *overrides]
    own = [f"model._target_=architectures.{name}"]
    theirs = ["model._target_=architectures.Transformers", f"+model.kind={name}"]
    return toy(*own if name in OWN else theirs, *overrides, experiment="architectures")


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param(
            name,
            layout,
            id=f"{name}-{len(layout) or 1}",
            marks=system if layout and name == "Llama" else learn,
        )
        for name in ("tutorial", *OWN, *OF_TRANSFORMERS)
        for layout in ((), SHARDED)
    ],
)
def test_the_losses_are_lightnings(trained, name, layout):
    theirs = trained(*model(name, "backend=lightning"))
    ours = trained(*model(name, "backend=jax", *layout))
    gaps = np.abs(ours.curve() - theirs.curve())
    print(f"\n{name} {layout}: first {gaps[0]:.1e}, most {gaps.max():.1e}")
    assert len(gaps) == 20 and gaps[0] < 1e-5 and gaps.max() < 5e-3
    assert ours.curve("eval/loss") == pytest.approx(theirs.curve("eval/loss"), abs=5e-3)
    assert "eager torch" not in ours.output
    kinds = [{n: (a.shape, a.dtype) for n, a in each.weights().items()} for each in (ours, theirs)]
    assert kinds[0] == kinds[1]


@learn
@pytest.mark.parametrize("name", [*OWN, *OF_TRANSFORMERS])
def test_they_learn_with_dropout_in_bf16(tmp_path, name):
    words = "backend=jax", "backend.precision=bf16", "+model.dropout=0.1"
    losses = train(tmp_path / "run", *model(name, *words)).curve()
    assert losses[-5:].mean() < losses[:5].mean()


@system
def test_everything_at_once_resumes_exactly(tmp_path):
    words = model(
        "ResNet",
        *("backend=jax", "+model.dropout=0.2", "optimizer.ema=0.9", "schedule.steps=8"),
        *("backend.devices=4", "backend.sharding=hsdp", "backend.microbatches=2"),
        *("backend.activation_checkpointing=true", "schedule.freeze=[layers.2]"),
    )
    straight, unchecked = train(tmp_path / "straight", *words), "backend.check_bridge=false"
    train(tmp_path / "broken", *words, unchecked, "run.stop_at=3")
    assert_same(train(tmp_path / "broken", *words, unchecked), straight)
    weights = straight.weights()
    assert not weights["layers.2.body.1.running_mean"].any()
    assert weights["layers.3.body.1.num_batches_tracked"] == 16


@system
def test_a_run_moves_from_one_backend_to_the_other_and_back(trained, tmp_path):
    straight, folder = trained(*model("ResNet", "backend=lightning")), tmp_path / "run"
    train(folder, *model("ResNet", "backend=lightning", "run.stop_at=6"))
    train(folder, *model("ResNet", "backend=jax", "run.stop_at=12"))
    moved = train(folder, *model("ResNet", "backend=lightning"))
    assert moved.curve() == pytest.approx(straight.curve(), abs=1e-3)
    assert moved.weights()["layers.2.body.1.num_batches_tracked"] == 20
