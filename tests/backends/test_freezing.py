"""`schedule.freeze`, and the counts of what trains."""

import json

import numpy as np
import pytest

from commands import PROJECT, assert_same, toy, train
from twinstep.runs.checkpoint_files import Checkpoint

pytestmark = pytest.mark.system


def states(run):
    found = (Checkpoint(run.path / f"checkpoints/{step}").state() for step in run.checkpoints)
    return [{name: each.read() for name, each in state.items()} for state in found]


def still(first, last):
    names = (name for name in last if name.startswith("model/"))
    return {
        name.removeprefix("model/") for name in names if np.array_equal(first[name], last[name])
    }


def with_state(state):
    return {name.split("/")[2] for name in state if name.startswith("optimizer/")}


def test_frozen_weights_and_statistics_stay_and_have_no_optimizer_state(
    backend, twinstep, tmp_path
):
    frozen = "schedule.freeze=[blocks.1]", "model.across_batch=true"
    arguments = toy(f"backend={backend}", *frozen, experiment="toy_gan")
    run = train(tmp_path / "run", *arguments, "checkpoint={every:1,keep_last:20}")
    first, *_, last = states(run)
    block = {name for name in run.weights() if name.startswith("blocks.1")}
    assert still(first, last) == block
    np.testing.assert_array_equal(last["model/blocks.1.norm.running_var"], 1)
    assert with_state(last) == {n for n in run.weights() if "running" not in n} - block
    assert "102 train and 315 are frozen in warmup" in run.output
    assert "245 train and 172 are frozen in main" in run.output
    assert "274 train and 143 are frozen in finetune" in run.output
    plan = json.loads(twinstep("plan", *arguments, "--json"))
    assert [phase["trained"] for phase in plan["phases"]] == [102, 245, 274]
    assert plan["memory"]["state"] == run.summary["attempts"][0]["state_bytes_per_device"]


def tuned(*overrides):
    targets = "model._target_=finetuning.Tuned", "schedule.steps=8", "schedule.freeze=[body]"
    return [f"--config-dir={PROJECT}", *targets, *overrides]


def test_a_modules_own_optimizer_and_hooks_leave_frozen_layers_alone(twinstep, tmp_path):
    run = train(tmp_path / "run", *tuned("checkpoint={every:1,keep_last:8}"))
    first, *_, last = states(run)
    assert still(first, last) == {n for n in run.weights() if not n.startswith("head")}
    np.testing.assert_array_equal(last["model/body.1.running_var"], 1)
    assert with_state(last) == {"head.weight", "head.bias"}
    assert "14 train and 84 are frozen\n" in run.output
    plan = json.loads(twinstep("plan", *tuned(), "--json"))
    assert (plan["parameters"]["trained"], plan["parameters"]["frozen"]) == (14, 84)

    train(tmp_path / "sharded", *tuned("run.stop_at=3"))
    assert_same(train(tmp_path / "sharded", *tuned("backend={devices:2,sharding:fsdp}")), run, 1e-5)


def test_freezing_all_that_an_optimizer_has_is_refused(twinstep):
    for arguments in (toy("schedule.freeze=['*']"), tuned("schedule.freeze=[body,head]")):
        assert "schedule.freeze leaves nothing to train" in twinstep(*arguments, expect=2)
