import math

import numpy as np
import pytest

from references import Bench, Reference, assert_close
from twinstep.config.composer import Composer
from twinstep.contracts.tensors import Lazy
from twinstep.schedule.timeline import Timeline
from twinstep_zoo.mae_resnet import MaeResNet
from twinstep_zoo.mae_resnet.released import canonical_name, canonical_weights

pytestmark = pytest.mark.reference
REFERENCE = Reference("mae_resnet")
CASES = REFERENCE.json["cases"]


class Case:
    def __init__(self, name):
        self.json, self.io = CASES[name], REFERENCE.tensors(f"{name}_io")
        stored, tiled = REFERENCE.tensors(f"{name}_weights"), self.json.get("tiled_shapes", {})
        filled = {n: np.resize(each, tiled.get(n, each.shape)) for n, each in stored.items()}
        self.weights = canonical_weights(filled)
        model = dict(self.json["model"])
        self.facts = {"channels": model.pop("in_channels"), "num_classes": model.pop("num_classes")}
        self.settings = {key: value for key, value in model.items() if key != "use_bf16"}
        self.batch = {
            "image": self.io["x"],
            "label": self.io["labels"].astype(np.int32),
            "hidden": self.io["mask_noise"] < self.io["mask_ratio"][:, None, None],
        }

    def under(self, prefix):
        return {n.removeprefix(prefix): a for n, a in self.io.items() if n.startswith(prefix)}

    def bench(self, backend, **config):
        model = {"_target_": "twinstep_zoo.mae_resnet.MaeResNet", **self.settings}
        return Bench(backend, self.facts, self.weights, model=model, **config)

    def twin(self, backend):
        """The plain module, and how to make and read its arrays."""
        definition = MaeResNet(**self.settings)
        weights = {name: Lazy.of(each) for name, each in self.weights.items()}
        if backend == "lightning":
            import torch

            from twinstep_lightning.modules import filled

            module = filled(lambda: definition.torch(self.facts), weights).requires_grad_(False)
            return module, torch.tensor, lambda maps: maps.permute(0, 2, 3, 1)
        from twinstep_jax.modules import filled

        module = filled(lambda rngs: definition.flax(self.facts, rngs), weights)
        return module, np.asarray, lambda maps: maps


@pytest.mark.parametrize("name", CASES)
def test_outputs_match(name, backend):
    case = Case(name)
    module, array, channels_last = case.twin(backend)

    def outputs(module, batch, knobs):
        x, mask = module.fold(batch["image"]), module.mask(batch["hidden"])
        guess, logits = module.autoencode(x * (1 - mask))
        maps = module.encoder(x * (1 - mask))
        found = {"mask": channels_last(mask), "recon": channels_last(guess), "logits": logits}
        found |= {f"encoder/{name}": channels_last(each)[:1] for name, each in maps.items()}
        found |= {f"per_example/{name}": each for name, each in module(batch, knobs).items()}
        found |= {f"features/{n}": each for n, each in module.features(batch["image"][:1]).items()}
        return found | {"nomask/logits": module.autoencode(x)[1]}

    if backend == "jax":
        from flax import nnx

        outputs = nnx.jit(outputs)
    batch = {key: array(each) for key, each in case.batch.items()}
    batch["label"] = array(case.batch["label"].astype(np.int64))
    found = outputs(module, batch, {"lambda_cls": case.json["forward"]["lambda_cls"]})
    inputs = ("x", "labels", "mask_ratio", "mask_noise")
    for key, expected in case.io.items():
        if key not in inputs and not key.startswith(("train/", "grad_norm/")):
            assert_close(np.asarray(found[key], np.float32), expected, name=key)
    if features := case.under("features/"):
        assert {key for key in found if key.startswith("features/")} == {
            f"features/{key}" for key in features
        }


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_match(name, backend, tmp_path):
    case = Case(name)
    # After one step from rest, SGD's momentum is the gradient.
    bench = case.bench(backend, optimizer={"name": "sgd", "momentum": 0.5, "lr": 0})
    shapes = bench.trainer.module_spec.parameters
    assert sum(map(math.prod, shapes.values())) == case.json["parameters"]
    knobs = {"lambda_cls": case.json["forward"]["lambda_cls"]}
    results = bench.step(case.batch, **knobs)
    for key, expected in case.json["results"].items():
        assert_close(results[key], expected, name=key)
    state = bench.state(tmp_path / "state")
    for key, expected in case.under("grad_norm/").items():
        gradient = state[f"optimizer/momentum_buffer/{canonical_name(key)}"]
        assert_close(np.linalg.norm(gradient.astype(float)), expected.item(), name=key)
    unmasked = bench.step(case.batch | {"hidden": case.batch["hidden"] & False}, **knobs)
    for key, expected in case.json["nomask_results"].items():
        assert_close(unmasked[key], expected, name=key)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "train" in case])
def test_training_steps_match(name, backend, tmp_path):
    case = Case(name)
    s, steps = case.json["train"]["settings"], case.json["train"]["steps"]
    warmup = {"from": 1e-6 / s["learning_rate"], "to": 1, "over": s["warmup_steps"]}
    ramp = {"to": s["finetune_cls"], "over": s["warmup_finetune"]}
    phases = {
        "pretrain": {"knobs": {"lr": warmup}},
        "finetune": {"length": s["finetune_last_steps"], "knobs": {"lambda_cls": ramp}},
    }
    optimizer = {
        "lr": s["learning_rate"],
        "weight_decay": s["weight_decay"],
        "betas": [s["b1"], s["b2"]],
        "clip": s["max_grad_norm"],
        "ema": s["ema_decay"],
    }
    schedule = {"steps": s["total_steps"], "phases": phases}
    bench, cell = (
        case.bench(backend, schedule=schedule, optimizer=optimizer),
        case.settings["patch_size"],
    )
    for step, expected in enumerate(steps):
        hidden = case.io["train/masks"][step, :, ::cell, ::cell, 0] > 0
        found = bench.step(case.batch | {"hidden": hidden}, step) | bench.plan(step).knobs
        assert abs(found["lr"] - expected["lr"]) <= 1e-9
        assert_close(found["grad_norm"], expected["g_norm"], 5e-3)
        for key in ("loss", "recon_loss", "cls_loss", "lambda_cls"):
            assert_close(found[key], expected[key], name=f"{key} at step {step}")
    state = bench.state(tmp_path / "state")
    for ours, theirs in {"model": "params", "ema": "ema"}.items():
        for key, expected in canonical_weights(case.under(f"train/{theirs}/")).items():
            assert_close(state[f"{ours}/{key}"], expected, name=key)


@pytest.mark.learn
@pytest.mark.parametrize("name", CASES)
def test_the_torch_twin_matches_through_the_bridge(name, tmp_path):
    test_results_and_gradients_match(name, "bridge", tmp_path / "gradients")
    if "train" in CASES[name]:
        test_training_steps_match(name, "bridge", tmp_path / "steps")


@pytest.mark.parametrize("expected", REFERENCE.json["schedules"], ids=lambda each: each["kind"])
def test_published_rates_match(expected):
    cosine = "schedule.phases.pretrain.knobs.lr={shape:cosine,to:1e-6}"
    config = Composer().config(
        [
            "+experiment=mae_resnet_latent_256",
            "dataset=digits",
            f"optimizer.lr={expected['learning_rate']}",
            f"schedule.steps={expected['total_steps']}",
            f"schedule.phases.warmup.length={expected['warmup_steps']}",
            *[cosine] * (expected["kind"] == "cosine"),
        ]
    )
    timeline = Timeline(config.schedule, config.optimizer, MaeResNet.knobs, int)
    rates = [timeline.at(step).knobs["lr"] for step in expected["steps"]]
    np.testing.assert_allclose(rates, expected["lr"], rtol=0, atol=1e-9)
