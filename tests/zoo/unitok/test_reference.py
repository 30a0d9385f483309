import functools
import math
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest

from references import Bench, Reference, assert_near, assert_passes_with_some_rounding
from twinstep import UsageError
from twinstep.config.composer import Composer
from twinstep.config.serialization import to_dict
from twinstep.config.validation import from_dict
from twinstep.contracts.tensors import Lazy
from twinstep.images import Preprocessing
from twinstep.schedule.timeline import Timeline
from twinstep_zoo import bpe
from twinstep_zoo.unitok import UniTok
from twinstep_zoo.unitok.evaluation import fidelity, zero_shot
from twinstep_zoo.unitok.released import canonical_weights

pytestmark = pytest.mark.reference
REFERENCE = Reference("unitok")
CASE, CONFIG = REFERENCE.json, REFERENCE.json["config"]
FORWARD = REFERENCE.tensors("forward")
BATCH, DECODED = CONFIG["batch"], CONFIG["reconstruction_batch"]
IMAGES = FORWARD["images"].transpose(0, 2, 3, 1)
FACTS = {"channels": 3, "image_size": [CONFIG["image_size"]] * 2}
RENAMED = {
    r"^disc\.heads\.(\d+)\.0\.": r"disc.\1.stem.",
    r"^disc\.heads\.(\d+)\.1\.fn\.": r"disc.\1.body.",
    r"^disc\.heads\.(\d+)\.2\.": r"disc.\1.logit.",
    r"(stem|body)\.0\.": r"\1.conv.",
    r"(stem|body)\.1\.": r"\1.norm.",
    r"^dino\.patch_embed\.proj": "dino.patch_embed",
    r"ls(\d)\.gamma": r"gamma\1",
    r"^lpips\.lins\.(\d)\.model\.1": r"lpips.groups.\1.mix",
    r"^lpips\.net\.slice(\d)\.(\d)": lambda m: (
        f"lpips.groups.{int(m[1]) - 1}.convs.{int(m[2]) // 2}"
    ),
}
OUR_NAMES = {"total": "loss", "clip": "clip_loss", "grad_norm_g": "grad_norm", "ramp": "gan_ramp"}
OUR_NAMES |= {"hinge": "disc_hinge", "bcr": "disc_bcr", "grad_norm_d": "disc_grad_norm"}
OUR_NAMES |= {"lr_g": "lr", "lr_d": "disc_lr"}
PERCENTAGES = {"usage_percent": "usage", "acc_real": "disc_real_accuracy"}
PERCENTAGES |= {"acc_fake": "disc_fake_accuracy"}


def canonical(tensors, prefix=""):
    tensors = {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}
    own = {n[7:]: Lazy.of(t) for n, t in tensors.items() if n.startswith("unitok.")}
    found = {name: each.read() for name, each in canonical_weights(own).items()}
    for name, each in tensors.items():
        if not re.match(r"unitok\.|disc\.x_", name):
            for theirs, ours in RENAMED.items():
                name = re.sub(theirs, ours, name)
            found[name] = each
    return found


def settings():
    model, text, dino = CONFIG["model"], CONFIG["text"], CONFIG["dino"]
    return {
        "widths": [model["C1"], model["C2"], model["D"]],
        "codes": model["codes_per_book"],
        **{k: model[k] for k in ("depth", "heads", "code_width", "codebooks", "embed_dim")},
        "drop_path": model["drop_path"],
        "decoded": [DECODED, BATCH],
        "text": {"depth": text["layers"], "vocabulary": text["vocab"]}
        | {k: text[k] for k in ("width", "heads", "context")},
        "discriminator": {"backbone": None, "grid": dino["pretrain_grid"]}
        | {k: dino[k] for k in ("width", "heads", "patch", "taps", "groups", "kernel")},
        "lpips": {"widths": CONFIG["vgg_widths"]} if CONFIG["image_size"] >= 48 else None,
    }


@functools.cache
def weights():
    found = canonical(REFERENCE.tensors("weights")) | {"quantizer.updates": np.zeros(1, "f4")}
    unused = [rf"dino\.blocks\.{n}\." for n in range(max(CONFIG["dino"]["taps"]) + 1, 100)]
    unused += ["lpips"] * (not settings()["lpips"])
    return {name: each for name, each in found.items() if not re.match("|".join(unused), name)}


def batch_with(draws=None, views=None, images=IMAGES):
    batch = {"image": images, "text": FORWARD["text"]}
    # The same columns with and without a discriminator, so that JAX compiles each stage once.
    augment = np.zeros((BATCH, 5, 7), np.float32)
    augment[:DECODED] = 0 if draws is None else draws.transpose(2, 0, 1)
    views = np.zeros((5, 2)) if views is None else views
    return batch | {"augment": augment, "views": np.tile(views.astype(np.int32), (BATCH, 1, 1))}


def published(steps, *overrides):
    arguments = ["+experiment=unitok_large", "dataset.root=absent", f"schedule.steps={steps}"]
    return Composer().config([*arguments, *overrides])


@pytest.fixture
def bench(backend, monkeypatch):
    fixed = {n: Lazy.of(t) for n, t in weights().items() if n.startswith(("dino.", "lpips."))}
    monkeypatch.setattr(UniTok, "fixed_weights", lambda self: fixed)
    (shared := compiled_bench(backend)).restart()
    return shared


@functools.cache
def compiled_bench(backend):
    """The reference's short run, with the published optimizer."""
    run = CONFIG["run"]
    lengths = {
        "warmup": run["warmup_epochs"],
        "alone": run["disc_start_epochs"] - run["warmup_epochs"],
        "ramp": run["disc_warmup_epochs"],
    }
    config = published(
        run["steps_per_epoch"] * run["epochs"],
        f"schedule.batch_size={BATCH}",
        *(f"schedule.phases.{k}.length={100 * n / run['epochs']}%" for k, n in lengths.items()),
    )
    return Bench(
        backend,
        FACTS,
        weights(),
        model={"_target_": "twinstep_zoo.unitok.UniTok", **settings()},
        schedule=to_dict(config.schedule),
        optimizer=to_dict(config.optimizer),
    )


def assert_scalars(found, expected, share):
    for key, value in expected.items():
        ours = (
            100 * found[PERCENTAGES[key]] if key in PERCENTAGES else found[OUR_NAMES.get(key, key)]
        )
        assert_near(ours, value, share, name=f"{key} at step {expected.get('step')}")


def forward_values(module, augment, given):
    image, start = given["image"], given["start"]
    found = {"conv_tokens": module.encoder.embed(image), "encoder_tokens": module.encoder(image)}
    found["latents"] = module.quant_proj(found["encoder_tokens"])
    found["quantised"], found["indices"], _ = module.quantizer(found["latents"])
    tokens = found["expanded_tokens"] = module.post_quant_proj(found["quantised"])
    real = image[:DECODED]
    return found | {
        "decoder_tokens": module.decoder.transform(tokens[:DECODED]),
        "reconstruction": module.decoder(tokens[:DECODED])[0],
        "image_features": module.image_features(tokens),
        "text_features": module.text_encoder(given["text"]),
        "prompts": module.text_encoder(given["prompts"]),
        "augmented": augment(real, given["draws"], given["blur"]),
        "logits_area": module.discriminate(real, start * 0 - 1),
        "logits_crop": module.discriminate(real, start),
        "logits_42": module.discriminate(real[:, :42, :42], start),
    }


def test_forward_values_match(backend):
    definition, lazy = from_dict(UniTok, settings()), {n: Lazy.of(t) for n, t in weights().items()}
    given = batch_with() | {
        "prompts": FORWARD["prompts"].reshape(-1, FORWARD["prompts"].shape[-1]),
        "draws": FORWARD["augment_draws"].T,
        "blur": np.full(DECODED, 0.6, np.float32),
        "start": np.tile(FORWARD["crop_offset"], (DECODED, 1)),
    }
    if backend == "jax":
        import jax

        from twinstep_jax.modules import filled
        from twinstep_zoo.unitok.flax_twin.augmentation import augment

        module = filled(lambda rngs: definition.flax(FACTS, rngs), lazy)
        found = jax.jit(forward_values, static_argnums=1)(module, augment, given)
    else:
        import torch

        from twinstep_lightning.modules import filled
        from twinstep_zoo.unitok.torch_twin.augmentation import augment

        module = filled(lambda: definition.torch(FACTS), lazy).requires_grad_(False)
        found = forward_values(module, augment, {k: torch.tensor(v) for k, v in given.items()})
    found = {name: np.asarray(each) for name, each in found.items()}
    prompts = found.pop("prompts").reshape(*FORWARD["prompts"].shape[:2], -1)
    found["zero_shot_logits"] = zero_shot.logits(found["image_features"], prompts)
    indices = found.pop("indices")
    np.testing.assert_array_equal(indices.reshape(*indices.shape[:2], -1), FORWARD["indices"])
    for name, each in found.items():
        if name in ("reconstruction", "augmented"):
            each = each.transpose(0, 3, 1, 2)
        elif each.ndim == 4:
            each = each.reshape(len(each), -1, each.shape[-1])
        assert_near(each, FORWARD[name], 1e-4, name=name)


def test_one_step_has_the_same_losses_and_gradients(bench, tmp_path):
    stored, expected = REFERENCE.tensors("step"), CASE["step"]
    knobs = {"gan_ramp": expected["ramp"], "blur": expected["blur"]}
    batch = batch_with(stored["draws"], stored["views"])
    found = bench.step(batch, bench.timeline.steps - 1, **knobs) | knobs
    assert_scalars(found, expected, 1e-3)
    forward = {k: v for k, v in CASE["forward"].items() if k not in ("fid", "inception_score")}
    assert_scalars(found, forward, 1e-4)
    state, gradients = bench.state(tmp_path / "state"), canonical(stored, "grad.")
    assert {f"optimizer/exp_avg/{n}" for n in gradients} == {k for k in state if "/exp_avg/" in k}
    for name, gradient in gradients.items():
        update = "disc" if name.startswith("disc.") else "main"
        rule = bench.config.optimizer.rules[update]
        # After one step from rest, Adam's first moment is a known share of the clipped gradient.
        norm = found["disc_grad_norm" if update == "disc" else "grad_norm"]
        share = (1 - rule.betas[0]) * min(1, rule.clip / (norm + 1e-6))
        assert_near(state[f"optimizer/exp_avg/{name}"] / share, gradient, 1e-3, 1e-5, name)


def assert_short_run(bench, folder, images, rate=1.0):
    bench.restart()
    stored = REFERENCE.tensors("run")
    draws = zip(stored["draws"], stored["views"], strict=True)
    for step, expected in enumerate(CASE["run"]):
        batch = batch_with(*next(draws) if expected["ramp"] else (), images=images)
        knobs = bench.plan(step).knobs
        found = bench.step(batch, step, lr=rate * knobs["lr"])
        assert ("disc_loss" in found) == (expected["ramp"] > 0)
        assert_scalars(found | knobs | {"step": step}, expected, 1e-3)
    state = bench.state(Path(tempfile.mkdtemp(dir=folder), "state"))
    for name, expected in canonical(stored, "final.").items():
        found = state[f"model/{name}"]
        if name.endswith("qkv.bias"):  # the keys' third has no true gradient
            found, expected = (each.reshape(3, -1)[::2] for each in (found, expected))
        if not name.endswith("logit.bias"):
            assert_near(found, expected, 0, 2e-5, name)


def test_the_short_run_matches(bench, tmp_path):
    assert_passes_with_some_rounding(functools.partial(assert_short_run, bench, tmp_path), IMAGES)


@pytest.mark.system
def test_no_rounding_excuses_a_rate_that_is_two_percent_off(bench, tmp_path):
    planted = functools.partial(assert_short_run, bench, tmp_path, rate=1.02)
    with pytest.raises(AssertionError, match="None of 50 roundings"):
        assert_passes_with_some_rounding(planted, IMAGES)


def test_the_published_schedule_matches():
    expected = CASE["schedule"]
    config = published(expected["steps_per_epoch"] * expected["epochs"])
    timeline = Timeline(config.schedule, config.optimizer, UniTok.knobs, int)
    for sample in expected["samples"]:
        plan = timeline.at(sample["step"])
        assert ("disc" in plan.phase.active) == (sample["ramp"] > 0)
        assert_scalars(plan.knobs | {"step": plan.step}, sample, 1e-9)


def test_captions_get_clips_ids():
    expected = CASE["tokenizer"]
    assert bpe.encode(expected["captions"], expected["context"]).tolist() == expected["ids"]


def test_the_scores_match():
    found = fidelity.frechet_distance(FORWARD["fid_a"], FORWARD["fid_b"])
    assert math.isclose(found, CASE["forward"]["fid"], rel_tol=1e-4)
    found = fidelity.inception_score(FORWARD["is_logits"])
    assert math.isclose(found, CASE["forward"]["inception_score"], rel_tol=1e-4)


def original(prefix):
    """One network's state dictionary, as the original's users have it."""
    import torch

    stored = REFERENCE.tensors("weights").items()
    return {n.removeprefix(prefix): torch.tensor(t) for n, t in stored if n.startswith(prefix)}


def test_the_frozen_networks_are_read_strictly_from_their_users_files(tmp_path):
    import torch

    files = {"dino.": "dinov2_vits14_pretrain.pth", "lpips.": "lpips_with_vgg.pth"}
    given = settings() | {"lpips": {"widths": CONFIG["vgg_widths"], "vgg": str(tmp_path)}}
    given["discriminator"]["backbone"] = str(tmp_path / files["dino."])
    definition = from_dict(UniTok, given, "model")
    for prefix, file in files.items():
        torch.save(original(prefix), tmp_path / file)
    found = definition.fixed_weights()
    expected = canonical(REFERENCE.tensors("weights"))
    assert {name for name in weights() if name.startswith(tuple(files))} <= found.keys()
    for name, each in found.items():
        np.testing.assert_array_equal(each.read(), expected[name])
    for prefix, file in files.items():
        *rest, (name, tensor) = (state := original(prefix)).items()
        wrong = {"extra": state | {"extra": tensor}, name: dict(rest)}
        for named, content in [*wrong.items(), (name, state | {name: tensor[None]})]:
            torch.save(content, tmp_path / file)
            with pytest.raises(UsageError, match=f"(?s){file}.*{named}"):
                definition.fixed_weights()
        torch.save(state, tmp_path / file)


def test_an_export_is_the_originals_own_checkpoint_and_converts_back(tmp_path, capsys):
    import torch

    definition = from_dict(UniTok, settings(), "model")
    definition.export_as("original", {n: Lazy.of(t) for n, t in weights().items()}, FACTS, tmp_path)
    assert "The original cannot load this file" in capsys.readouterr().err
    stored = torch.load(tmp_path / "unitok_tokenizer.pth", weights_only=True)
    expected = {"unitok": original("unitok.")}
    torch.testing.assert_close(stored["trainer"], expected, rtol=0, atol=0)
    back = UniTok.convert(tmp_path)
    for key in ("widths", "depth", "heads", "code_width", "codebooks", "codes", "text"):
        assert getattr(back.definition, key) == getattr(definition, key)
    assert Preprocessing.from_facts(back.facts) == Preprocessing.from_facts(FACTS)
    for name, each in back.weights.items():
        np.testing.assert_array_equal(each.read(), weights()[name])
