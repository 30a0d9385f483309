import subprocess
import sys

import numpy as np
import pytest

import twinstep
from commands import PROJECT, toy
from folders import make_run
from twinstep import RunError, UsageError


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.system
def test_training_gives_the_commands_run(trained, tmp_path, capsys):
    overrides = ["+experiment=toy", "backend=lightning", f"run.root={tmp_path}"]
    run = twinstep.train(*overrides, config_dir=PROJECT)
    assert (run.status, run.step, run.settings["optimizer.lr"]) == ("finished", 20, 0.01)
    assert "Finished at step 20" in capsys.readouterr().out
    steps, losses = run.metrics()["train/loss"]
    assert steps.tolist() == list(range(1, 21))
    np.testing.assert_allclose(losses, trained(*toy("backend=lightning")).curve(), 1e-5)
    assert run.rows()[-1]["eval/loss"] == run.results["eval/loss"] and len(run.rows()) == 20
    assert twinstep.train(*overrides, config_dir=PROJECT, quiet=True) == run
    assert not capsys.readouterr().out
    assert twinstep.find_runs(tmp_path, "seed=0") == [run] and not twinstep.find_runs(
        tmp_path, "seed=1"
    )


@pytest.mark.system
def test_failures_are_exceptions(tmp_path):
    def train(*overrides):
        twinstep.train("+experiment=toy", f"run.root={tmp_path}", *overrides, config_dir=PROJECT)

    with pytest.raises(UsageError, match=r"Did you mean optimizer\.lr"):
        train("optimizer.lrr=1")
    with pytest.raises(UsageError, match="one run"):
        train("seed=0,1")
    with pytest.raises(UsageError, match=r"^backend\.nodes=2"):
        train("backend.nodes=2")
    with pytest.raises(RunError, match="planted in the last rank"):
        train("model.fault=raise")
    with pytest.raises(UsageError, match="not a run folder"):
        twinstep.open_run(tmp_path)


def test_an_export_loads_as_either_frameworks_module(trained):
    import torch
    from flax import nnx

    run, x = trained(*toy("backend=lightning")), np.ones((2, 6), np.float32)
    module = twinstep.load_torch(run.path / "export", config_dir=PROJECT)
    twin = twinstep.load_flax(twinstep.open_run(run.path), config_dir=PROJECT)
    raw = twinstep.load_torch(run.path, weights="raw", trust=["toy"])
    assert (
        isinstance(module, torch.nn.Module) and isinstance(twin, nnx.Module) and not module.training
    )
    np.testing.assert_array_equal(module.head.weight.detach(), run.weights("ema")["head.weight"])
    np.testing.assert_array_equal(raw.head.weight.detach(), run.weights()["head.weight"])
    guess = module.guess({"x": torch.from_numpy(x), "index": 0}, {})["guess"].detach()
    np.testing.assert_allclose(twin.guess({"x": x, "index": 0}, {})["guess"], guess, atol=1e-5)
    with pytest.raises(UsageError, match="If you trust it"):
        twinstep.load_torch(run.path / "export")


def test_reading_and_reporting_import_no_framework(tmp_path):
    make_run(tmp_path / "run")
    script = (
        "import sys, twinstep; assert 'hydra' not in sys.modules; run = twinstep.open_run('run'); "
        "assert len(run.metrics()['train/loss'].values) == 15; "
        "twinstep.save_report([run], 'r.html'); "
        "assert not {'jax', 'torch', 'plotly'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (tmp_path / "r.html").exists()
