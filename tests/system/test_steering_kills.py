"""Decisions fall on the same steps in a run that is killed around each of them."""

import pytest

from commands import assert_same, toy, train
from with_trainer import PROJECTS

pytestmark = pytest.mark.system

STEERED = (
    *("schedule.steps=60", "eval.every=2", "eval.samples=16", "backend.devices=2"),
    "schedule.phases.main.until={metric:eval/loss,below:0.5}",
    "plateau={metric:eval/loss,patience:2,min_delta:0.1,phases:[finetune]}",
    "early_stop={metric:eval/loss,patience:3,min_delta:0.1,phases:[finetune]}",
)


def killed_around(straight, words, folder):
    """Kills between each decision and the next checkpoint, or before the decision is shared."""
    *earlier, last = sorted({each["step"] for each in straight.summary["decisions"]})
    moments = f"after_steps:{[step + 1 for step in earlier]},in_evaluations:[{last}]"
    killer = f"+callbacks.killer={{_target_:steerers.KillOnce,{moments}}}"
    for _ in range(len(earlier) + 1):
        assert train(folder, *words, killer, expect=None).summary["status"] != "finished"
    return train(folder, *words, killer)


def assert_steered_alike(run, straight):
    assert_same(run, straight)
    for key in ("status", "step", "decisions", "phases", "best", "stopped_early"):
        assert run.summary[key] == straight.summary[key], key
    assert run.summary["status"] == "finished" and run.summary["best"]["step"] in run.checkpoints


def test_on_two_devices(backend, tmp_path):
    words = toy(f"backend={backend}", "backend.sharding=fsdp", "optimizer.ema=null", *STEERED)
    straight = train(tmp_path / "straight", *words)
    actions = [each["action"] for each in straight.summary["decisions"]]
    assert actions == ["end_phase", "scale", "stop"], straight.output
    assert_steered_alike(killed_around(straight, words, tmp_path / "killed"), straight)


def test_with_a_lightning_module_that_is_evaluated_each_epoch(tmp_path, monkeypatch):
    monkeypatch.setenv("HOOKS", str(tmp_path / "hooks"))
    words = (
        *toy()[:1],
        *(f"--config-dir={PROJECTS}", "model._target_=habits.Talkative"),
        *("dataset._target_=loading.weighted", "schedule.steps=20epochs", "log.every=1"),
        "early_stop={metric:eval/count,patience:2,best_is:max}",
    )
    straight = train(tmp_path / "straight", *words)
    assert straight.summary["step"] * 20 == 3 * straight.summary["steps"]
    assert (tmp_path / "hooks").read_text().count("on_train_end") == 1
    killer = f"+callbacks.killer={{_target_:steerers.KillOnce,after_steps:[{straight.step}]}}"
    train(tmp_path / "killed", *words, killer, expect=-9)
    assert_steered_alike(train(tmp_path / "killed", *words, killer), straight)
