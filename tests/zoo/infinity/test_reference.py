import importlib
import math

import numpy as np
import pytest

import infinity_cases as cases
from infinity_cases import CASE, REFERENCE, channels_last, on
from references import assert_near
from twinstep import Draws
from twinstep.config.composer import Composer
from twinstep.config.serialization import to_dict
from twinstep.schedule.timeline import Timeline
from twinstep_zoo.infinity import Infinity
from twinstep_zoo.infinity.captions import chosen_caption
from twinstep_zoo.infinity.released import canonical_names
from twinstep_zoo.infinity.sampling import request
from twinstep_zoo.infinity.scales import Scales, ending_in
from twinstep_zoo.infinity.tokenizer.definition import training_grids

pytestmark = pytest.mark.reference
STEP, EXTRAS = REFERENCE.tensors("step"), REFERENCE.tensors("extras")
SIZES = {"0.06M": 7, "0.25M": 10, "0.60M": 12, "1M": 13}
SCALES = Scales(CASE["batch"]["ratio"], len(CASE["batch"]["scales"]))


def under(prefix):
    return canonical_names({n[len(prefix) :]: a for n, a in STEP.items() if n.startswith(prefix)})


def quantiser(backend):
    name = {"jax": "flax", "lightning": "torch"}[backend]
    return importlib.import_module(f"twinstep_zoo.infinity.tokenizer.{name}_quantiser")


def published(rates, kind, total):
    """The 2B preset, with the overrides that the manual gives for each of the original's names."""
    holds = {"lin00": 0, "lin0": 0.05, "lin": 0.15, "exp": 0.15, "cos": 0}
    shape = {"cos": "cosine", "exp": "exponential"}.get(kind, "linear")
    return Composer().config(
        [
            "+experiment=infinity_2b",
            "dataset=twemoji",
            "model.tokenizer_from=unread",
            "schedule=infinity_decaying",
            f"schedule.steps={total}",
            f"optimizer={{lr:{rates['peak_lr']},weight_decay:{rates['wd']}}}",
            f"schedule.phases.warmup.length={rates['warmup_steps']}",
            f"schedule.phases.warmup.knobs.lr.from={rates['lr_start']}",
            f"schedule.phases.warmup.knobs.weight_decay.to={rates['wd_end'] / rates['wd']}",
            f"schedule.phases.train.knobs.lr={{shape:{shape},hold:{holds[kind]},to:{rates['lr_end']}}}",
        ]
    )


def test_tokens_and_logits_match(backend):
    def outputs(twin, batch):
        clean = twin.encode({"image": batch["image"]}, {})
        return clean, twin.tokenizer.decoder(clean["code"][:1]), twin.teacher_forced(batch, {})

    clean, decoded, found = on(backend, outputs, cases.batch(), model=cases.definition())
    np.testing.assert_array_equal(clean["bits"], STEP["clean_bits"])
    assert_near(clean["features"], channels_last(STEP["features"]))
    assert_near(clean["code"], channels_last(STEP["quantized"]))
    assert_near(decoded.clip(-1, 1), channels_last(STEP["reconstruction"]))
    np.testing.assert_array_equal(found["bits"], STEP["labels"])
    for name in ("inputs", "pooled"):
        assert_near(found[name], STEP[name], name=name)
    assert_near(found["logits"].reshape(STEP["logits"].shape), STEP["logits"])


def test_metrics_gradients_and_updates_match(backend, tmp_path):
    rates = CASE["optimizer"]
    config = published(rates, rates["schedule"], rates["total_steps"])
    optimizer = to_dict(config.optimizer) | {key: rates[key] for key in ("clip", "betas", "eps")}
    schedule = to_dict(config.schedule)
    schedule["phases"]["warmup"]["knobs"].pop("clip")
    bench, batch = cases.bench(backend, schedule=schedule, optimizer=optimizer), cases.batch()
    trained = bench.trainer._optimization.updates["main"].parameters
    shapes = bench.trainer.module_spec.parameters
    assert sum(math.prod(shapes[name]) for name in trained) == CASE["model"]["parameters"]
    decayed = canonical_names(dict.fromkeys(CASE["grad_norms"]) | dict.fromkeys(CASE["decayed"], 1))
    assert {n: group.parameters[n].decays for n, group in trained.items()} == {
        n: bool(d) for n, d in decayed.items()
    }

    for step, expected in enumerate(CASE["steps"]):
        found = bench.step(batch, step) | bench.plan(step).knobs
        for theirs, value in expected.items():
            assert found[{"wd": "weight_decay"}.get(theirs, theirs)] == pytest.approx(value, 1e-4)
        if not step:
            check_metrics(found)
            check_gradients(bench.state(tmp_path / "first"))
    state = bench.state(tmp_path / "last")
    for name, expected in under("after/").items():
        assert_near(state[f"model/{name}"], expected, name=name)


def check_metrics(found):
    assert (found["loss"], found["grad_norm"]) == pytest.approx(
        (CASE["loss"], CASE["grad_norm"]), 1e-4
    )
    names = [("token_loss", "loss_mean", "loss", 1)]
    names += [(f"{each}_accuracy", f"{each}_acc", f"{each}_acc", 100) for each in ("bit", "token")]
    for ours, overall, stem, unit in names:
        assert unit * found[ours] == pytest.approx(CASE["metrics"][overall], 1e-4)
        per_scale = [unit * found[f"{ours}_{n + 1:02}"] for n in range(SCALES.count)]
        assert per_scale == pytest.approx(CASE["metrics"][f"{stem}_per_scale"], 1e-4)


def check_gradients(state):
    """After one step from rest, Adam's first moment is a known share of the gradient."""
    rates = CASE["optimizer"]
    share = (1 - rates["betas"][0]) * min(1, rates["clip"] / (CASE["grad_norm"] + 1e-6))
    for name, expected in canonical_names(CASE["grad_norms"]).items():
        norm = np.linalg.norm(state[f"optimizer/exp_avg/{name}"].astype(float))
        assert norm / share == pytest.approx(expected, 1e-4), name
    for name, expected in under("grad/").items():
        assert_near(state[f"optimizer/exp_avg/{name}"] / share, expected, name=name)


@pytest.mark.parametrize("expected", CASE["variants"], ids=lambda each: each["bit_reduction"])
def test_other_objectives_match(expected, backend):
    bench = cases.bench(backend, cases.objective_settings(expected), optimizer={"name": "sgd"})
    found = bench.step(cases.batch())
    for name in ("loss", "grad_norm"):
        assert found[name] == pytest.approx(expected[name], 1e-4)


def test_cached_sampling_matches_the_original_and_the_full_masked_pass(backend):
    s, given = CASE["sample"], cases.batch()
    sampling = {"guidance": s["cfg"], "temperature": s["tau"], "top_p": s["top_p"]}
    model = cases.definition(sampling=sampling)

    class Given:
        def encode(self, prompt):
            return given["text"][s["text_sample"], : given["text_length"][s["text_sample"]]]

    size = SCALES.pixels(model.token_pixels)
    batch = request(model, Given(), "", size, Draws(0, "", 0, np.arange(1)))

    def outputs(twin, batch):
        sampled = twin.sample(batch, {})
        canvas = quantiser(backend).Canvas(batch["canvas"], 1)
        inputs = []
        for grid, span in zip(SCALES.grids, SCALES.spans, strict=True):
            inputs.append(canvas.tokens(grid))
            canvas.add(sampled["bits"][:, span], grid)
        join = importlib.import_module("jax.numpy" if backend == "jax" else "torch").concatenate
        inputs = join(inputs[1:], 1)
        condition = twin.condition(*(batch[n][0] for n in ("text", "text_length", "unconditional")))
        return sampled, twin.masked_pass(join([inputs, inputs]), condition, SCALES)

    batch["uniform"] = EXTRAS["sample/uniform"]
    found, (guided, unguided) = on(backend, outputs, batch, model=model)
    np.testing.assert_array_equal(found["bits"], EXTRAS["sample/bits"])
    assert_near(found["logits"].reshape(EXTRAS["sample/logits"].shape), EXTRAS["sample/logits"])
    assert_near(found["image"], channels_last(EXTRAS["sample/image"]))
    assert_near(found["logits"][0], (s["cfg"] * guided + (1 - s["cfg"]) * unguided) / s["tau"])


def test_patchified_tokens_match(backend):
    grids = tuple(map(tuple, CASE["patchify"]["scales"]))
    scales, flips = ending_in(grids[-1]), EXTRAS["patchify/flip_mask"].astype(bool)
    assert scales.grids == grids
    folded = [
        flips[:, 4 * span.start : 4 * span.stop]
        .reshape(len(flips), h, 2, w, 2, -1)
        .transpose(0, 1, 3, 5, 2, 4)
        .reshape(len(flips), h * w, -1)
        for (h, w), span in zip(grids, scales.spans, strict=True)
    ]
    inputs, labels, _ = on(
        backend,
        lambda features, flips: quantiser(backend).tokenise(features, scales, 2, flips),
        channels_last(EXTRAS["patchify/features"]),
        np.concatenate(folded, 1),
    )
    np.testing.assert_array_equal(labels, EXTRAS["patchify/labels"])
    assert_near(inputs, EXTRAS["patchify/inputs"])


def test_the_tokenizers_own_loss_and_gradients_match(backend):
    features, keep = channels_last(EXTRAS["quantizer/features"]), EXTRAS["quantizer/keep"]
    grids = training_grids(features.shape[1])
    assert grids == list(map(tuple, CASE["quantizer"]["scales"]))

    def outputs(features, keep, weight):
        def objectives(features):
            code, losses = quantiser(backend).quantise(features, grids, keep, weight)
            return (4 * (losses * keep).sum() / keep.sum(), (code**2).mean()), losses.mean(0)

        if backend == "jax":
            import jax

            return objectives(features), jax.jacrev(objectives, has_aux=True)(features)[0]
        import torch

        found = objectives(features.requires_grad_())
        return found, [torch.autograd.grad(x, features, retain_graph=True)[0] for x in found[0]]

    weight = np.ones(len(features), np.float32)
    ((loss, _), aux), gradients = on(backend, outputs, features, weight[:, None] * keep, weight)
    assert loss == pytest.approx(CASE["quantizer"]["loss"], 1e-4)
    assert_near(aux[keep > 0], EXTRAS["quantizer/aux"])
    for found, name in zip(gradients, ("grad_aux", "grad_output"), strict=True):
        assert_near(found, channels_last(EXTRAS[f"quantizer/{name}"]), name=name)


@pytest.mark.parametrize("expected", CASE["schedules"], ids=lambda each: each["size"])
def test_scales_and_positions_match(expected):
    scales = Scales(expected["ratio"], SIZES[expected["size"]])
    assert list(map(list, scales.grids)) == expected["scales"]
    assert (list(scales.pixels(16)), sum(scales.lengths)) == (
        expected["pixels"],
        expected["length"],
    )
    assert Infinity().trained_scales(expected["pixels"]) == scales
    positions = EXTRAS[f"rope/{expected['ratio']:.3f}_{expected['size']}"]
    np.testing.assert_array_equal(scales.positions(), positions)


@pytest.mark.parametrize("kind", ["lin00", "lin0", "lin", "cos", "exp"])
def test_rates_decay_and_clip_limits_match(kind):
    expected = CASE["lr_curves"]
    config = published(expected, kind, total := expected["total_steps"])
    timeline = Timeline(config.schedule, config.optimizer, {}, int)
    knobs = [timeline.at(step).knobs for step in expected["steps"]]
    clips = [5 * (0.3 ** (20 * step / (total - 1)) + 0.2) for step in expected["steps"]]
    for name, values in {
        "lr": expected[kind],
        "weight_decay": expected["wd_values"],
        "clip": clips,
    }.items():
        assert [each[name] for each in knobs] == pytest.approx(values, 1e-4), name


@pytest.mark.parametrize("case", CASE["captions"]["cases"])
def test_caption_rules_match(case):
    brief, cuts = (
        case["u"] < CASE["captions"]["short_prob"],
        case["long_caption_type"] != "user_prompt",
    )
    # The original draws n as a whole number, so the case's is found among all that can come.
    choices = [
        chosen_caption(case["long_caption"], case["text"], brief, cuts, uniform)
        for uniform in np.arange(100) / 100
    ]
    if case["n"]:
        choices = [each for each in choices if each.count(".") + 1 == case["n"]]
    assert set(choices) == {case["result"]}
