"""Presets, schedules, pretrained parts, and whole runs."""

import itertools
import math
import re
from collections import Counter

import numpy as np
import pytest
from safetensors.numpy import save_file

from commands import BACKENDS, assert_same, train
from references import Bench
from twinstep import UsageError
from twinstep.config.composer import Composer
from twinstep.config.serialization import to_dict
from twinstep.config.validation import from_dict
from twinstep.contracts.backend_config import BackendConfig
from twinstep.data.batches import Share, TrainBatches
from twinstep.data.twemoji import Twemoji
from twinstep.jobs.trials import make_trial
from twinstep.model.initial import initial_values
from twinstep.schedule.timeline import Timeline
from twinstep.weights import name_matches
from twinstep_zoo.lpips import DEPTHS
from twinstep_zoo.unitok import UniTok
from twinstep_zoo.unitok.settings import TextTower
from unitok_runs import TINY

LIGHTNING = *TINY, "backend=lightning"


def shapes_of(definition):
    from twinstep_lightning.twin import Twin

    return Twin(lambda: definition.torch({}), BackendConfig(), empty=True).module_spec.parameters


def test_published_presets_have_the_published_parts():
    config, sizes = (
        Composer().config(["+experiment=unitok_large", "dataset.root=absent"]),
        Counter(),
    )
    for name, shape in shapes_of(config.model.build()).items():
        sizes[name.partition(".")[0]] += math.prod(shape)
    assert (sizes["encoder"], sizes["decoder"]) == (332_331_936, 352_402_531)
    assert (sizes["quant_proj"], sizes["post_quant_proj"]) == (3_246_784, 7_615_744)
    assert (sizes["quantizer"], sizes["text_encoder"]) == (262_144, 123_650_304)
    assert (sizes["disc"], sizes["dino"]) == (7_386_245, 22_056_576)
    assert sizes.total() - sizes["disc"] - sizes["dino"] - sizes["lpips"] == 820_298_692


@pytest.mark.parametrize(
    ("name", "deviation"),
    [
        ("encoder.blocks.0.attn.qkv.weight", 0.02),
        ("encoder.stages.1.1.conv1_1x1.weight", (2 / 1280) ** 0.5),
        ("encoder.stages.1.1.conv2_kxk.weight", (2 / 9) ** 0.5),
        ("encoder.pool.proj.bias", (3 * 9 * 320) ** -0.5),
        ("decoder.up_conv3.1.conv1_1x1.weight", 0.5 * (2 / 800) ** 0.5),
        ("disc.0.stem.conv.weight", 0.5 * 384**-0.5),
        ("quantizer.codebooks", 1 / (36 * 24**0.5)),
        ("text_encoder.positional_embedding", 0.01),
        ("text_encoder.blocks.0.attn.proj.weight", (2 * 12 * 768) ** -0.5),
        ("text_encoder.projection.weight", 768**-0.5),
    ],
)
def test_first_weights_have_the_published_spread(name, deviation):
    definition = UniTok(depth=1)
    values = initial_values(definition, shapes_of(definition), 0)[name].read()
    assert values.std() == pytest.approx(deviation, rel=0.05)


@pytest.mark.parametrize(("steps", "ramp"), [(10, "0"), (10, "5%"), (5, "0")])
def test_short_runs_and_no_ramp_still_reach_the_full_weight(steps, ramp):
    overrides = f"schedule.steps={steps}", f"schedule.phases.ramp.length={ramp}"
    config = Composer().config(["+experiment=unitok_large", "dataset.root=absent", *overrides])
    last = Timeline(config.schedule, config.optimizer, UniTok.knobs, int).at(steps - 1)
    assert last.phase.active == ("main", "disc")
    expected = {"gan_ramp": 1, "blur": 0, "lr": 5e-5, "disc_lr": 2e-6}
    assert {name: last.knobs[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"losses": {"gan": -0.4}}, "losses.gan"),
        ({"codebooks": 7}, "codebooks=7 does not divide"),
        ({"lpips": None, "losses": {"lpips": 2}}, "has no effect"),
        ({"discriminator": {"taps": [3, 1]}}, "rising order"),
    ],
)
def test_unfit_settings_are_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        from_dict(UniTok, settings, "model")


def test_the_refusal_of_an_idle_gan_weight_gives_overrides_that_work():
    typed = "+experiment=unitok model.discriminator=null optimizer=adamw schedule=warmup_cosine"
    with pytest.raises(UsageError, match=r"model\.losses\.gan has no effect") as raised:
        make_trial(Composer(), typed.split())
    advised = re.findall(r"'(~[\w.]+)'", str(raised.value))
    config = make_trial(Composer(), [*typed.split(), *advised]).config
    assert list(config.schedule.phases) == ["warmup", "train"] and not config.optimizer.updates


@pytest.mark.parametrize(("side", "message"), [(40, "multiples of 16"), (32, "model.lpips=null")])
def test_unfit_pictures_are_refused(side, message):
    with pytest.raises(UsageError, match=message):
        UniTok().check({"channels": 3, "image_size": [side, side]})


def test_the_built_in_pictures_have_the_stated_split():
    data = Twemoji().open()
    assert (len(data.train), len(data.val)) == (1538, 376)


@pytest.mark.system
def test_a_run_brings_in_the_discriminator_and_evaluates(trained):
    run = trained(*LIGHTNING)
    np.testing.assert_allclose(
        run.curve("train/gan_ramp"), [0] * 4 + [1 / 3, 2 / 3] + [1] * 4, 1e-6
    )
    assert len(run.curve("train/disc_loss")) == len(run.curve("train/adaptive")) == 6
    measured = {"psnr", "codebook_usage", "recall_at_10", "text_to_image_recall_at_1"}
    assert {f"eval/{name}" for name in measured} <= run.summary["metrics"].keys()
    assert list(run.path.glob("media/*/eval_reconstructions.png"))
    assert run.main_metrics[0] == run.summary["metrics"]["eval/psnr"]
    weights = run.weights()
    assert weights["quantizer.updates"] == 10  # evaluation counts for nothing
    assert not [name for name in weights if name.startswith("dino.")]


@pytest.mark.system
def test_resuming_before_inside_and_after_the_ramp_changes_nothing(trained, tmp_path):
    for step in (2, 5, 8):
        train(tmp_path / "run", *LIGHTNING, f"run.stop_at={step}")
    assert_same(train(tmp_path / "run", *LIGHTNING), trained(*LIGHTNING))


@pytest.mark.system
def test_a_missing_pretrained_part_stops_the_run_before_it_starts(tmp_path):
    absent = f"model.discriminator.backbone={tmp_path / 'dino'}"
    run = train(tmp_path / "run", *LIGHTNING, absent, expect=2)
    assert f"{absent} does not exist" in run.output
    assert not run.rows


def clip_checkpoint(weights):
    """The towers under the names that OpenCLIP gives a ViTamin."""
    renamed = {".norm1.": ".ln_1.", ".norm2.": ".ln_2.", "blocks": "transformer.resblocks"}
    renamed |= {"qkv.": "in_proj_", "attn.proj": "attn.out_proj", "fc1": "c_fc", "fc2": "c_proj"}
    renamed |= {"encoder.norm.": "encoder.ln_final.", "text_encoder.": "text."}
    stored = {"logit_scale": np.ones(()), "visual.head.proj.weight": np.ones((2, 2))}
    for name, each in weights.items():
        if name == "text_encoder.projection.weight":
            stored["text.text_projection"] = each.T.copy()
        elif name.startswith("text_encoder."):
            for ours, theirs in renamed.items():
                name = name.replace(ours, theirs)
            stored[name] = each
        elif name.startswith("encoder."):
            inner = "" if name.split(".")[1] in ("blocks", "norm") else "patch_embed.backbone."
            stored[f"visual.trunk.{inner}{name[8:]}".replace("expand", "shortcut.expand")] = each
    return stored


@pytest.mark.system
def test_clip_weights_locked_text_lpips_and_accumulation(trained, tmp_path):
    import torch

    source, rng = trained(*LIGHTNING).weights(), np.random.default_rng(0)
    save_file(clip_checkpoint(source), tmp_path / "clip.safetensors")
    places = [n for n in range(30) if n not in (4, 9, 16, 23)][::2]
    vgg = {f"features.{n}.weight": rng.normal(0, 0.3, (4, 4 if n else 3, 3, 3)) for n in places}
    assert len(vgg) == sum(DEPTHS)
    save_file(
        vgg | {f"features.{n}.bias": np.zeros(4) for n in places}, tmp_path / "vgg.safetensors"
    )
    torch.save(
        {f"lin{n}.model.1.weight": torch.ones(1, 4, 1, 1) for n in range(5)}, tmp_path / "lin.pth"
    )
    run = train(
        tmp_path / "run",
        *LIGHTNING,
        "model.clip=clip.safetensors",
        "model.text.lock=all_but_projection",
        "model.lpips={vgg:vgg.safetensors,channels:lin.pth,widths:[4,4,4,4,4]}",
        "dataset.image_size=48",
        "backend={microbatches:2,precision:bf16}",
        "run.stop_at=5",
    )
    assert "shrinks the set of negatives" in run.output
    assert run.curve("train/lpips").min() > 0
    weights = run.weights()
    moved = {name for name in source if not np.array_equal(weights[name], source[name])}
    assert {n for n in moved if n.startswith("text_encoder")} == {"text_encoder.projection.weight"}
    name = "encoder.stem.conv1.weight"
    assert 0 < np.abs(weights[name] - source[name]).max() < 0.05


@pytest.mark.system
@pytest.mark.parametrize(
    ("change", "message"),
    [("text.ln_final.bias", "lacks text_encoder.norm.bias"), ("text.extra", "text_encoder.extra")],
)
def test_clip_weights_that_do_not_match_are_named(change, message, trained, tmp_path):
    stored = clip_checkpoint(trained(*LIGHTNING).weights())
    if stored.pop(change, None) is None:
        stored[change] = np.ones(2)
    save_file(stored, tmp_path / "clip.safetensors")
    run = train(tmp_path / "run", *LIGHTNING, "model.clip=clip.safetensors", expect=2)
    assert message in " ".join(run.output.split())


@pytest.mark.learn
def test_the_backends_agree_when_given_the_same_codes():
    config = Composer().config(["+experiment=unitok"])
    definition = config.model.build()
    data = definition.prepare_data(Twemoji().open())
    first = initial_values(definition, shapes_of(definition), 0)
    weights = {name: each.read() for name, each in first.items() if not name.startswith("dino.")}
    settings = {key: to_dict(getattr(config, key)) for key in ("model", "schedule", "optimizer")}
    benches = [Bench(backend, data.facts, weights, **settings) for backend in BACKENDS]
    batches = TrainBatches(
        data.train, lambda b, d: definition.prepare(b, d, "train"), Share(32), 0, 20
    )
    ramp = benches[0].timeline.phases[2].start
    # The preset's first twenty steps, and then twenty from the start of the ramp.
    losses = []
    for step in itertools.chain(range(20), range(ramp, ramp + 20)):
        batch = batches[step]
        batch |= benches[1].predict("encode", batch)
        losses.append([bench.step(batch, step)["loss"] for bench in benches])
    differences = np.abs(np.divide(*np.transpose(losses)) - 1)
    print(f"{differences[0]:.1e} {differences[:20].max():.1e} {differences.max():.1e}")
    assert differences[0] < 1e-4
    assert differences.max() < 5e-3


@pytest.mark.learn
def test_the_longer_preset_learns(tmp_path):
    metrics = train(tmp_path / "run", "+experiment=unitok_twemoji").summary["metrics"]
    assert metrics["eval/psnr"] >= 18
    assert metrics["eval/recall_at_10"] >= 0.25
    assert metrics["eval/codebook_usage"] > 0.5


@pytest.mark.parametrize(
    ("lock", "unlocked", "trained_parts"),
    [
        ("all", 0, ""),
        ("all_but_projection", 0, "projection"),
        ("all", 1, "projection"),
        ("all", 2, "projection norm blocks.10"),
        ("all_but_projection", 3, "projection norm blocks.10 blocks.9"),
    ],
)
def test_unlocked_text_layers_count_from_the_projection(lock, unlocked, trained_parts):
    text = TextTower(lock=lock, depth=11)
    frozen = UniTok(text=text, lock_text_unlocked_layers=unlocked).frozen
    parts = ["token_embedding", "positional_embedding", "norm", "projection"]
    parts += [f"blocks.{number}" for number in range(11)]
    free = {p for p in parts if not any(name_matches(f"text_encoder.{p}.x", f) for f in frozen)}
    assert free == set(trained_parts.split())


def test_unlocking_needs_a_lock_and_that_many_layers():
    assert (
        UniTok(text=TextTower(lock="all"), lock_text_unlocked_layers=14).frozen == UniTok().frozen
    )
    with pytest.raises(UsageError, match="tower's 14 layers"):
        UniTok(text=TextTower(lock="all"), lock_text_unlocked_layers=15)
    with pytest.raises(UsageError, match="no effect without"):
        UniTok(lock_text_unlocked_layers=1)
