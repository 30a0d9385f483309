"""What a step does, on the toy model."""

import logging

import numpy as np
import pytest

from commands import BACKENDS, PROJECT, assert_same, toy, train
from references import Bench


@pytest.fixture
def bench(backend, monkeypatch):
    monkeypatch.syspath_prepend(PROJECT)
    from toy import Toy

    def make(model=None, **config):
        definition = Toy(**(model or {}))
        shapes = {n: tuple(p.shape) for n, p in definition.torch({}).named_parameters()}
        rng = np.random.default_rng(0)
        weights = {name: definition.initial(name, shape, rng) for name, shape in shapes.items()}
        return Bench(backend, {}, weights, model={"_target_": "toy.Toy", **(model or {})}, **config)

    return make


def batch(poison=0.0):
    rng = np.random.default_rng(1)
    x, y = rng.standard_normal((8, 6), np.float32), rng.standard_normal((8, 5), np.float32)
    return {"x": x + poison, "y": y, "known": rng.random((8, 5)) < 0.5, "index": np.arange(8)}


def moved(before, after, prefix="model/"):
    names = [name for name in before if name.startswith(prefix)]
    return {name for name in names if not np.array_equal(before[name], after[name])}


def test_backends_agree_across_an_unfreezing_and_a_late_second_update(trained):
    jax, lightning = (trained(*toy(f"backend={b}", experiment="toy_gan")) for b in BACKENDS)
    assert_same(lightning, jax, 1e-5)
    assert len(jax.curve("train/critic_loss")) == 8
    assert (jax.curve("train/grad_norm") > 0.05).all()
    assert len({(run.path / "export/model.json").read_text() for run in (jax, lightning)}) == 1


def test_backends_agree_under_sgd_with_batch_statistics_and_accumulation(trained):
    sgd = "optimizer={name:sgd,momentum:0.9,eps:1e-8}", "model.across_batch=true"
    runs = [trained(*toy(f"backend={b}", *sgd, "backend.microbatches=2")) for b in BACKENDS]
    assert_same(*runs, 1e-5)


def test_frozen_weights_and_statistics_stay_bit_identical(bench, tmp_path):
    schedule = {"steps": 6, "phases": {"a": {"length": 3, "freeze": ["blocks.0"]}, "b": {}}}
    toy = bench(
        {"across_batch": True}, schedule=schedule, optimizer={"weight_decay": 0.5, "ema": 0.7}
    )
    start = toy.state(tmp_path / "0")
    for step in range(3):
        toy.step(batch(), step)
    frozen = toy.state(tmp_path / "3")
    inside = {name for name in start if name.startswith("model/blocks.0.")}
    assert moved(start, frozen) == {name for name in start if name.startswith("model/")} - inside
    assert not moved(start, frozen, "ema/blocks.0.")
    assert "model/blocks.0.norm.running_var" in inside
    toy.step(batch(), 3)
    thawed = toy.state(tmp_path / "4")
    assert moved(frozen, thawed) >= inside
    assert thawed["optimizer/step/blocks.0.up.weight"] == 1
    assert thawed["optimizer/step/blocks.1.up.weight"] == 4


def test_rates_decay_masks_and_limits(bench, tmp_path):
    optimizer = {
        "lr": 0.5,
        "weight_decay": 0.2,
        "no_decay": ["*.bias"],
        "lr_scales": {"critic.2": 0.5},
    }
    toy = bench(optimizer=optimizer)
    before = toy.state(tmp_path / "0")
    toy.step(batch() | {"y": 9 * toy.predict("guess", batch())["guess"]})
    after = toy.state(tmp_path / "1")
    # The critic takes no part in this loss, so decay is all that moves it.
    for name, factor in {
        "critic.0.weight": 0.9,
        "critic.2.weight": 0.95,
        "critic.0.bias": 1,
    }.items():
        np.testing.assert_allclose(after[f"model/{name}"], factor * before[f"model/{name}"], 1e-6)
    assert after["model/gain"] == np.float32(1.02)


def test_a_non_finite_step_changes_no_weight_statistic_or_moment(bench, tmp_path):
    toy = bench({"across_batch": True}, optimizer={"weight_decay": 0.1})
    toy.step(batch())
    before = toy.state(tmp_path / "1")
    toy.step(batch(poison=np.float32("inf")), 1)
    assert not moved(before, toy.state(tmp_path / "2"), "")


@pytest.mark.parametrize("backend", ["jax"])
@pytest.mark.parametrize(("freeze", "compilations"), [([], 1), (["stem"], 2)])
def test_a_new_phase_compiles_only_if_the_frozen_set_changes(bench, freeze, compilations, caplog):
    import jax

    knobs = {"lr": {"to": 0.0}, "contrast": {"to": 1.0}, "weight_decay": 0.5}
    phases = {"a": {"length": 2}, "b": {"knobs": knobs, "freeze": freeze}}
    toy = bench({"across_batch": True}, schedule={"steps": 5, "phases": phases})
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        for step in range(5):
            toy.step(batch(), step)
    assert caplog.text.count("Compiling jit(train_step)") == compilations


def test_non_finite_steps_are_counted_and_a_streak_fails_the_run(backend, tmp_path):
    poisoned = "model.poisoned=[1,9,10,11]", "run.max_nonfinite=3"
    run = train(tmp_path / "run", *toy(f"backend={backend}", *poisoned), expect=1)
    assert "not finite 3 times in a row, up to step 12" in run.output
    assert f"The last good checkpoint is run/checkpoints/{run.checkpoints[-1]}" in run.output
    assert "Traceback" not in run.output
    assert (run.summary["status"], run.curve("train/skipped")[-1]) == ("failed", 4)


@pytest.mark.system
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bit_products_follow_the_curve_with_float32_weights(backend, precision, trained):
    exact = trained(*toy(f"backend={backend}"))
    run = trained(*toy(f"backend={backend}", f"backend.precision={precision}"))
    assert 1e-5 < np.abs(run.curve() / exact.curve() - 1).max() < 0.05
    assert {each.dtype.name for each in run.weights().values()} == {"float32"}


@pytest.mark.system
def test_an_overflow_lowers_the_loss_scale_and_is_no_divergence(backend, tmp_path):
    (tmp_path / "offset").write_text("1000")
    huge = f"dataset.file={tmp_path / 'offset'}", "backend.precision=fp16", "run.max_nonfinite=1"
    train(tmp_path / "run", *toy(f"backend={backend}", *huge, "run.stop_at=3"))
    run = train(tmp_path / "run", *toy(f"backend={backend}", *huge))
    assert run.curve("train/loss_scale")[:4].tolist() == [1024, 512, 256, 128]
    assert 4 <= run.curve("train/skipped")[-1] < 15


@pytest.mark.system
def test_a_frameworks_own_optimizer_trains_and_resumes_exactly(backend, trained, tmp_path):
    name = {"jax": "optax.lion", "lightning": "torch.optim.RMSprop"}[backend]
    options = {"jax": "{b1:0.8}", "lightning": "{momentum:0.5}"}[backend]
    arguments = toy(f"backend={backend}", f"optimizer={{name:{name},eps:1e-8,options:{options}}}")
    train(tmp_path / "run", *arguments, "run.stop_at=7")
    run = train(tmp_path / "run", *arguments)
    assert_same(run, trained(*arguments))
    assert run.curve()[-3:].mean() < 0.7 * run.curve()[:3].mean()


def test_the_debug_switch_lists_parameters_without_gradient(backend, twinstep):
    output = twinstep(*toy(f"backend={backend}", "run.check_gradients=true", "run.stop_at=1"))
    idle = "critic.0.bias, critic.0.weight, critic.2.bias, critic.2.weight"
    assert f"no gradient at step 1: {idle}\n" in output


def test_running_out_of_memory_names_the_keys_that_help(twinstep):
    output = twinstep(*toy("backend=lightning", "model.fault=memory"), expect=1)
    assert "ran out of memory" in output
    assert "backend.microbatches" in output


@pytest.mark.system
def test_a_run_imports_only_its_own_framework(backend, tmp_path):
    env = {"PYTHONPROFILEIMPORTTIME": "1"}
    run = train(tmp_path / "run", *toy(f"backend={backend}"), cold=True, env=env)
    lines = (run.output + (run.path / "logs/rank-0.log").read_text()).splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines if line.startswith("import time")}
    assert (
        imported & {"jaxlib", "torch._C"} == {"jax": {"jaxlib"}, "lightning": {"torch._C"}}[backend]
    )


@pytest.mark.system
def test_a_plain_module_keeps_what_it_froze_itself_and_its_tied_weights(tmp_path):
    (tmp_path / "mine.py").write_text("""
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(6, 5).requires_grad_(False)
        self.layers = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Linear(5, 5))
        self.layers[2].weight = self.layers[0].weight

    def forward(self, batch, knobs):
        return {"loss": (self.layers(self.first(batch["x"])) - batch["y"]).square().mean(1)}
""")
    arguments = "model._target_=mine.Net", "dataset._target_=toy.Points", "backend=lightning"
    arguments += "schedule.steps=10", "optimizer.eps=1e-4", f"--config-dir={PROJECT}"
    env = {"PYTHONPATH": str(tmp_path)}
    early = train(tmp_path / "run", *arguments, "run.stop_at=1", env=env, cold=True).weights()
    late = train(tmp_path / "run", *arguments, "backend.devices=2", env=env, cold=True).weights()
    assert moved(early, late, "first") == set()
    assert moved(early, late, "layers.0") >= {"layers.0.weight"}
    assert "layers.2.weight" not in late
    assert late["layers.1.num_batches_tracked"] == 10


@pytest.mark.parametrize("backend", ["lightning"])
def test_a_large_state_is_spread_over_files_and_reads_back(bench, tmp_path):
    toy = bench({"width": 1024, "hidden": 1024})
    state = toy.state(tmp_path / "state")
    assert len(list((tmp_path / "state").iterdir())) > 4
    assert sum(each.nbytes for each in state.values()) == toy.trainer.state_bytes()
    assert state["model/blocks.1.down.weight"].std() == pytest.approx(1 / 32, rel=0.01)
