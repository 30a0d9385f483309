"""Projects that were written for Lightning's `Trainer` give its numbers here."""

import json

import numpy as np
import pytest
import torch

import twinstep as api
from commands import assert_same, train
from with_trainer import PROJECTS, assert_as_fitted, fitted, project

NAMES = ("classifier", "tagger", "autoencoder")
SHARDED = ("backend.devices=2", "backend.sharding=fsdp")
pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def both(tmp_path_factory, trained):
    """Returns Lightning's trainer, its results, and our run from the same first weights."""
    folder = tmp_path_factory.mktemp("lightning")

    def call(name, *overrides):
        trainer, results, weights = fitted(name, folder)
        run = trained(*(arguments := project(name, f"init_from={weights}", *overrides)))
        run.arguments = arguments
        return trainer, results, run

    return call


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *((name, ()) for name in NAMES),
        ("classifier", SHARDED),
        ("autoencoder", SHARDED),
        ("classifier", ("backend.devices=2",)),
        ("autoencoder", ("backend.devices=2",)),
    ],
)
def test_losses_metrics_and_weights_are_the_trainers(both, name, layout):
    trainer, expected, run = both(name, *layout)
    assert_as_fitted(run, trainer, expected)


@pytest.mark.parametrize(
    ("name", "layout"), [*((name, ()) for name in NAMES), ("autoencoder", SHARDED)]
)
def test_resuming_within_and_between_epochs_changes_nothing(both, tmp_path, name, layout):
    *_, straight = both(name, *layout)
    first = straight.arguments
    for stop in (6, 8):
        train(tmp_path / "run", *first, f"run.stop_at={stop}")
    assert_same(train(tmp_path / "run", *first), straight)


def test_an_epochs_metrics_survive_a_change_of_devices(both, tmp_path):
    *_, straight = both("classifier")
    first = straight.arguments
    train(tmp_path / "run", *first, "run.stop_at=2")
    train(tmp_path / "run", *first, "run.stop_at=6", *SHARDED)
    assert_same(train(tmp_path / "run", *first), straight, tolerance=1e-4)


def test_further_evaluations_leave_the_training_alone(both):
    *_, plain = both("classifier")
    *_, watched = both("classifier", "optimizer.ema=0.5", "eval.quick_every=3")
    assert {key: watched.results[key] for key in plain.results} == plain.results
    assert watched.results[16, "eval_ema/val/loss"] != plain.results[16, "eval/val/loss"]


def test_test_step_and_predict_step_give_the_trainers_results(both, twinstep, tmp_path):
    trainer, _, run = both("classifier")
    module, data, own = trainer.lightning_module, trainer.datamodule, f"--config-dir={PROJECTS}"
    twinstep("eval", run.path, own, "--split=test", "-o", "test")
    (found,) = json.loads((tmp_path / "test/results.json").read_text())
    (expected,) = trainer.test(module, datamodule=data, verbose=False)
    assert found["metrics"] == pytest.approx({"test/acc": expected["acc"], "test/examples": 30})

    expected = torch.cat(trainer.predict(module, datamodule=data))
    np.save(tmp_path / "pixels.npy", data.parts[2][:][0])
    twinstep("predict", run.path, own, "--split=predict", "-o", "split.pt")
    twinstep("predict", run.path / "export", own, "pixels.npy", "-o", "file.npy")
    np.testing.assert_allclose(torch.cat(torch.load(tmp_path / "split.pt")), expected, atol=1e-5)
    np.testing.assert_allclose(np.load(tmp_path / "file.npy"), expected, atol=1e-5)


def test_eval_repeats_a_figure_that_depends_on_the_modules_own_numbers(both, twinstep, tmp_path):
    *_, run = both("tagger")
    twinstep("eval", run.path / "export", f"--config-dir={PROJECTS}", "-o", "again")
    (found,) = json.loads((tmp_path / "again/results.json").read_text())
    assert found["metrics"]["eval/nll"] == run.results[17, "eval/nll"]
    *_, run = both("autoencoder")
    assert api.load_torch(run.path, config_dir=PROJECTS).sparsity == pytest.approx(0.15)


def test_a_loaded_module_is_the_users_own_and_free_of_twinstep(both):
    trainer, _, run = both("tagger")
    module = api.load_torch(run.path, config_dir=PROJECTS)
    assert type(module) is type(trainer.lightning_module)
    assert "log" not in vars(module) and module.logger is None
    torch.testing.assert_close(module.head.weight, trainer.lightning_module.head.weight)


def test_plan_counts_the_state_of_the_modules_own_optimizer(twinstep):
    plan = json.loads(twinstep("plan", *project("classifier"), "--json"))
    assert (plan["batch_size"], plan["steps"]) == (32, 16)
    assert plan["memory"]["optimizer"] >= 2 * 4 * plan["parameters"]["total"]
