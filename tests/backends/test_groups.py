"""Several optimizers in one backward pass."""

import json
import re

import numpy as np
import pytest
import torch

from commands import BACKENDS, assert_same, toy, train
from references import Bench
from twinstep import UsageError
from twinstep.config.optimizer import OptimizerConfig
from twinstep.config.schema import ScheduleConfig
from twinstep.config.validation import from_dict
from twinstep.schedule.timeline import Timeline

RNG = np.random.default_rng(0)
FIRST = {name: RNG.standard_normal(4, np.float32) for name in "abcd"}
SLOPES = [{name: RNG.standard_normal((1, 4), np.float32) for name in FIRST} for _ in range(6)]
ADAMAX = {"jax": "optax.adamax", "lightning": "torch.optim.Adamax"}
GROUPS = (
    "+optimizer.groups.ends={parameters:[stem,head],name:sgd,lr:0.3,momentum:0.9}",
    "+optimizer.groups.body={parameters:[blocks],name:muon,weight_decay:0.2}",
    "+optimizer.updates.critic.groups.last={parameters:[critic.2],name:sgd}",
)


def bench(backend, optimizer, **schedule):
    model = {"_target_": "slopes.Slopes", "shapes": {name: [4] for name in FIRST}}
    schedule |= {"batch_size": 1}
    return Bench(backend, {}, FIRST, model=model, optimizer=optimizer, schedule=schedule)


def by_torch():
    """Makes the steps of the test below with three optimizers and one clip."""
    a, b, c, d = weights = [torch.nn.Parameter(torch.tensor(each)) for each in FIRST.values()]
    optimizers = [
        torch.optim.AdamW(
            [{"params": [a]}, {"params": [d], "lr": 0.3}], 0.1, (0.8, 0.9), 1e-8, 0.2
        ),
        torch.optim.SGD([b], 0.5, momentum=0.9, weight_decay=0.1),
        torch.optim.Adamax([c], 0.1),
    ]
    for step, slopes in enumerate(SLOPES):
        for name, weight in zip(FIRST, weights, strict=True):
            weight.grad = None if name == "b" and step < 2 else torch.tensor(slopes[name][0])
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        for group in (g for each in optimizers for g in each.param_groups if step == 2):
            group["lr"] *= 0.5 * (0.1 if group["params"][0] is d else 1)
            group["weight_decay"] *= 3
        for optimizer in optimizers:
            optimizer.step()
    return {name: each.detach().numpy() for name, each in zip(FIRST, weights, strict=True)}


def test_groups_share_the_clip_the_knobs_and_the_skipping_of_a_step(backend, tmp_path):
    groups = {
        "plain": {
            "parameters": "b",
            "name": "sgd",
            "lr": 0.5,
            "momentum": 0.9,
            "weight_decay": 0.1,
        },
        "native": {"parameters": "c", "name": ADAMAX[backend], "weight_decay": 0},
        "fast": {"parameters": "d", "lr": 0.3},
    }
    main = {"lr": 0.1, "betas": [0.8, 0.9], "weight_decay": 0.2, "clip": 1.0, "groups": groups}
    later = {"knobs": {"lr": 0.5, "weight_decay": 3, "fast_lr": 0.1}}
    run = bench(
        backend, main, steps=6, phases={"held": {"length": 2, "freeze": "b"}, "rest": later}
    )
    for step, slopes in enumerate(SLOPES):
        run.step(slopes, step)
        run.step(slopes | {"a": slopes["a"] * np.nan}, step)
    state = run.state(tmp_path / "state")
    for name, expected in by_torch().items():
        np.testing.assert_allclose(state[f"model/{name}"], expected, atol=1e-5, err_msg=name)
    assert [key for key in state if key.endswith("/b") and "model" not in key] == [
        "optimizer/momentum_buffer/b"
    ]


def test_a_plateau_lowers_a_groups_rate_even_if_the_updates_own_is_zero():
    settings = from_dict(OptimizerConfig, {"lr": 0, "groups": {"g": {"parameters": "a", "lr": 2}}})
    timeline = Timeline(ScheduleConfig(), settings, {}, int)
    timeline.scale("lr", 0.25, 5)
    assert [timeline.at(step).knobs["g_lr"] for step in (4, 5)] == [2, 0.5]
    assert timeline.rates(["main"]) == ["lr", "g_lr"]


@pytest.mark.parametrize(
    ("group", "complaint"),
    [
        ({"parameters": []}, "groups.g.parameters is empty"),
        ({"parameters": "e"}, "groups.g.parameters: 'e' matches no tensor"),
        ({"parameters": "[ab]"}, "groups.g.parameters: the group first also has a"),
        ({"parameters": "d"}, "groups.g.parameters: all are frozen for the whole run"),
        ({"name": "sgd", "eps": 1e-8}, "groups.g.eps has no effect on sgd"),
        ({"momentum": 0.9}, "groups.g.momentum has no effect on adamw"),
        ({"name": "muon", "momentum": 0.9}, "Set optimizer.muon.momentum"),
        ({"clip": 1}, "groups.g.clip is not a setting"),
        ({"name": "adamww"}, "groups.g.name=adamww is not known"),
        ({"name": "own"}, "groups.g.name=own is only for the whole model"),
        ({"name": "torch.optim.Rprop"}, "Set optimizer.groups.g.weight_decay=0"),
    ],
)
def test_a_mistake_in_a_group_is_named(group, complaint):
    groups = {"first": {"parameters": "a"}, "g": {"parameters": "b"} | group}
    with pytest.raises(UsageError, match=re.escape(complaint)):
        bench("lightning", {"weight_decay": 0.1, "groups": groups}, freeze="d")


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"muon": {"steps": 3}}, "muon has no effect on adamw"),
        ({"name": "own", "groups": {"g": {"parameters": "a"}}}, "groups has no effect"),
        (
            {
                "groups": {"g": {"parameters": "a"}},
                "updates": {"g": {"parameters": "b", "method": "m"}},
            },
            "groups.g would share the knob g_lr",
        ),
    ],
)
def test_settings_without_an_effect_of_their_own_are_refused(settings, complaint):
    with pytest.raises(UsageError, match=complaint):
        from_dict(OptimizerConfig, settings)


def grouped(backend, *overrides):
    return toy(f"backend={backend}", *GROUPS, *overrides, experiment="toy_gan")


@pytest.mark.system
def test_both_backends_give_the_same_run_and_say_what_trains_what(trained):
    runs = [trained(*grouped(backend)) for backend in BACKENDS]
    assert_same(*runs, 2e-5)
    np.testing.assert_allclose(runs[0].curve("train/ends_lr"), 30 * runs[0].curve("train/lr"))
    for run in runs:
        assert "sgd has 101 in the group ends: head, stem; 2 biases" in run.output
        assert "muon has 224 in the group body: blocks.*.down, blocks.*.up\n" in run.output


@pytest.mark.system
def test_groups_resume_exactly_and_plan_knows_their_size(backend, trained, twinstep, tmp_path):
    whole = trained(*grouped(backend))
    train(tmp_path / "run", *grouped(backend, "run.stop_at=7"))
    moved = "optimizer.groups.ends.parameters=[stem]", "run.accept_changes=true"
    refused = train(tmp_path / "run", *grouped(backend, *moved), expect=2)
    assert re.search(r"state of sgd, which adamw cannot continue for head\.", refused.output)
    assert_same(train(tmp_path / "run", *grouped(backend)), whole)
    plan = json.loads(twinstep("plan", *grouped(backend), "--json"))
    assert plan["memory"]["state"] == whole.summary["attempts"][0]["state_bytes_per_device"]
