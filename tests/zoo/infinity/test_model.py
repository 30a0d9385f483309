"""What has no reference numbers: draws, first values, other labels, warm starts and presets."""

import functools
import importlib
import math

import numpy as np
import pytest

import infinity_cases as cases
from infinity_cases import on
from twinstep import Draws, UsageError
from twinstep.config.composer import Composer
from twinstep.config.validation import from_dict
from twinstep.contracts.tensors import Lazy
from twinstep.data.captions import encode_captions
from twinstep.data.twemoji import Twemoji
from twinstep.model.plain import as_definition
from twinstep_zoo.infinity import BitTokenizer, Infinity
from twinstep_zoo.infinity.metrics import with_tail
from twinstep_zoo.infinity.sampling import request
from twinstep_zoo.infinity.scales import RATIOS, Scales, ending_in

SMALL = {
    "width": 16,
    "depth": 3,
    "heads": 2,
    "text_encoder": "builtin",
    "text_dim": 8,
    "text_length": 4,
    "tokenizer": {"bits": 3, "base_channels": 4, "groups": 2, "res_blocks": 1}
    | {"encoder_mult": [1], "decoder_mult": [1]},
}


def small(**changes):
    return from_dict(Infinity, SMALL | changes, "model")


def shapes(model):
    import torch

    with torch.device("meta"):
        return {name: tuple(p.shape) for name, p in model.torch({}).named_parameters()}


def random_weights(model):
    rng = np.random.default_rng(0)
    return {n: rng.normal(0, 0.4, shape).astype(np.float32) for n, shape in shapes(model).items()}


def prepared(model, count=2, side=4, mode="train", step=0):
    image = np.random.default_rng(0).integers(0, 256, (count, side, side, 3), np.uint8)
    batch = {"image": image, "caption": encode_captions(["a red heart"] * count, 16)}
    return model.prepare(batch, Draws(0, mode, step, step * count + np.arange(count)), mode)


@pytest.mark.parametrize(
    ("name", "transformer", "tokenizer"),
    [
        ("125m", 125_185_696, 110_118_051),
        ("361m", 361_633_792, 110_118_051),
        ("940m", 940_944_832, 110_118_051),
        ("2200m", 2_256_694_912, 110_118_051),
        ("4700m", 4_716_421_888, 110_118_051),
        ("2b", 2_204_564_032, 110_118_051),
        ("2b_512", 2_204_564_032, 110_118_051),
        ("2b_1024", 2_204_564_032, 110_118_051),
        ("8b", 8_375_791_824, 81_624_209),
        ("tokenizer_256", 0, 110_118_051),
        ("tokenizer_mixed", 0, 110_118_051),
        ("tokenizer_8b", 0, 81_624_209),
    ],
)
def test_published_presets_have_the_published_sizes_and_need_no_files(name, transformer, tokenizer):
    config = Composer().config([f"+experiment=infinity_{name}", "dataset.root=absent"])
    model = as_definition(config.model)
    model.check(config.declared.facts)
    sizes = {
        n: math.prod(s) for n, s in shapes(model).items() if not n.startswith(("critic", "lpips"))
    }
    flan_t5_xl = sum(sizes.pop(n) for n in list(sizes) if n.startswith("t5."))
    assert flan_t5_xl == 1_223_527_424 * bool(transformer)
    frozen = sum(size for n, size in sizes.items() if "coder." in n)
    assert (sum(sizes.values()) - frozen, frozen) == (transformer, tokenizer)


def test_from_four_scales_on_a_pictures_shape_names_its_bucket():
    for scales in (Scales(ratio, count) for ratio in RATIOS for count in range(4, 14)):
        assert ending_in(scales.grids[-1]) == scales


def test_equal_weights_make_every_scale_count_the_same_after_truncation():
    model = small(scale_weights="equal", max_scales=3)
    scales = model.trained_scales((8, 8))
    assert [model.token_weights(scales)[span].sum() for span in scales.spans] == pytest.approx(
        [1 / 3] * 3
    )


def test_training_draws_have_the_published_rates():
    model = small(flip_scales=2, drop_path=0.4)
    batch = prepared(model, 4000)
    assert batch["unconditional"].mean() == pytest.approx(0.1, abs=0.02)
    assert (batch["paths"] == 0).mean((0, 2)) == pytest.approx([0, 0.2, 0.4], abs=0.02)
    assert batch["paths"].mean() == pytest.approx(1, abs=0.02)
    assert not batch["flips"][:, 5:].any()
    # One rate serves a whole batch, so batches differ by far more than their sampling error.
    rates = [prepared(model, 200, step=step)["flips"][:, 1:5].mean() for step in range(40)]
    assert min(rates) < 0.04 and 0.26 < max(rates) < 0.33


def test_evaluation_drops_nothing_and_only_its_variant_flips():
    plain, flipped = (prepared(small(), 500, mode=mode) for mode in ("eval", "flipped"))
    assert plain.keys() == flipped.keys() == {"image", "text", "text_length", "flips"}
    assert (plain["flips"].mean(), flipped["flips"].mean()) == (0, pytest.approx(0.1, abs=0.01))


def test_first_values_have_the_published_spreads():
    model = small(width=192, depth=8, text_dim=64, text_length=64)
    sizes, sigma = shapes(model), (3 * 192) ** -0.5

    def first(name):
        return model.initial(name, sizes[name], np.random.default_rng(0))

    for name, spread in {
        "blocks.0.sa.mat_qkv.weight": sigma,
        "text_proj_for_sos.proj.weight": sigma,
        "shared_ada_lin.1.weight": sigma,
        "lvl_embed.weight": sigma,
        "blocks.1.ca.proj.weight": sigma / 4,
        "blocks.2.ffn.fc2.weight": sigma / 4,
        "head.weight": sigma * 0.02,
        "head_ada_lin.1.weight": sigma * 1e-3,
    }.items():
        assert first(name).std() == pytest.approx(spread, rel=0.1), name
    rows = first("blocks.0.ada_gss")[0, 0].std(1) * 192**0.5
    assert rows == pytest.approx([5e-6] * 2 + [1e-3] * 4, rel=0.2)
    assert np.abs(first("cfg_uncond")).max() * 8 == pytest.approx(2, abs=0.02)
    assert np.exp(first("blocks.0.sa.scale_mul_1H11")) == pytest.approx(4)
    assert (first("text_norm.weight") == 1).all() and not first("blocks.0.sa.q_bias").any()


def test_top_p_removes_rare_classes_and_the_rest_come_in_proportion(backend):
    labels = importlib.import_module(
        f"twinstep_zoo.infinity.{'flax' if backend == 'jax' else 'torch'}_labels"
    )
    uniform = (np.arange(900, dtype=np.float32) + 0.5) / 900
    logits = np.log(np.tile(np.float32([0.3, 0.06, 0.6, 0.04]), (900, 1)))
    classes = on(backend, functools.partial(labels.drawn, top_p=0.85), logits, uniform)
    assert np.bincount(classes, minlength=4).tolist() == [300, 0, 600, 0]


def test_twins_agree_on_patchified_truncated_index_labels_with_a_negative_prompt():
    sampling = {"negative": "blue", "guidance": [1, 2], "temperature": [2, 1, 0.5]}
    tokenizer = SMALL["tokenizer"] | {"bits": 1}
    model = small(
        depth=1, tokenizer=tokenizer, patchify=True, labels="index", max_scales=2, sampling=sampling
    )
    wish = request(model, model.encoder, "red", (8, 8), Draws(0, "", 0, np.arange(2)))
    assert wish["text_length"].tolist() == [[1, 1]] * 2 and not wish["unconditional"].any()

    def outputs(twin, batch, wish):
        metrics = twin(batch, {})
        totals = {"loss": metrics["loss"], "right": metrics["bit_accuracy"].total}
        return totals | twin.teacher_forced(batch, {}), twin.sample(wish, {})

    batch, weights = prepared(model, side=8), random_weights(model)
    flax, (found, sampled) = (
        on(b, outputs, batch, wish, model=model, tensors=weights) for b in ("jax", "lightning")
    )
    for theirs, ours in zip(flax, (found, sampled), strict=True):
        for name, value in ours.items():
            np.testing.assert_allclose(theirs[name].astype(float), value, atol=1e-4, err_msg=name)
    assert (found["logits"].shape, sampled["image"].shape) == ((2, 5, 1, 16), (2, 8, 8, 3))
    logits, index = found["logits"][:, :, 0], found["bits"] @ [8, 4, 2, 1]
    chosen = np.take_along_axis(logits, index[..., None], 2)[..., 0]
    assert found["loss"] == pytest.approx((np.log(np.exp(logits).sum(2)) - chosen).mean(1), 1e-5)
    guessed = np.unpackbits(logits.argmax(2).astype(np.uint8)[..., None], 2)[..., 4:]
    assert found["right"] == pytest.approx((guessed == found["bits"]).mean(2).sum(1))


def test_padding_of_the_text_changes_nothing():
    batch, model = cases.batch(), cases.definition()
    padding = np.arange(model.text_length) >= batch["text_length"][:, None]
    noisy = batch | {"text": np.where(padding[..., None], 7, batch["text"])}
    first, second = (
        on("lightning", lambda twin, b: twin.score(b, {}), each, model=model)
        for each in (batch, noisy)
    )
    assert padding.any() and (first["loss"] == second["loss"]).all()


def test_low_precision_reaches_the_blocks_and_nothing_else(backend):
    from twinstep.contracts.backend_config import BackendConfig
    from twinstep.contracts.outputs import Knobs

    model, settings = small(depth=1), BackendConfig(precision="bf16")
    batch, weights = prepared(model) | {"weight": np.ones(2, np.float32)}, random_weights(model)

    def outputs(twin, batch):
        import torch

        with torch.autocast("cpu", torch.bfloat16):
            return twin.teacher_forced(batch, {})

    if backend == "jax":
        import jax

        from twinstep_jax.twin import Twin

        twin = Twin(functools.partial(model.flax, {}), settings)
        arrays = {n: twin.canonical[n].to_native(Lazy.of(a)).read() for n, a in weights.items()}
        key = jax.random.key(0)
        rounded = jax.jit(lambda a, b: twin.call("teacher_forced", a, key, None, b, Knobs({}))[0])(
            arrays, batch
        )
    else:
        rounded = on(backend, outputs, batch, model=model, tensors=weights)
    exact = on(
        "lightning", lambda t, b: t.teacher_forced(b, {}), batch, model=model, tensors=weights
    )
    for name in ("features", "inputs", "pooled"):
        np.testing.assert_allclose(rounded[name], exact[name], atol=2e-5, err_msg=name)
    assert rounded["logits"].dtype == np.float32
    assert 1e-4 < np.abs(rounded["logits"] - exact["logits"]).max() < 0.5


@pytest.mark.parametrize("length", [2, 6])
def test_a_warm_start_fits_the_empty_caption_and_renews_only_outer_layers(length):
    def lazy(model, value):
        return {name: Lazy.of(np.full(shape, value)) for name, shape in shapes(model).items()}

    model = small(labels="index", text_length=length, tokenizer_from="elsewhere")
    taken = model.adopt(lazy(small(), 1), lazy(model, 0))
    assert {name: each.shape for name, each in taken.items()} == shapes(model)
    assert taken["cfg_uncond"].read()[:, 0].tolist() == [1, 1, 1, 1, 0, 0][:length]
    renewed = {name.split(".")[0] for name, each in taken.items() if not each.read().any()}
    assert renewed == {"head", "tokenizer"}
    wider = small(width=32)
    assert wider.adopt(lazy(small(), 1), lazy(wider, 0))["blocks.0.sa.q_bias"].shape == (16,)


def test_the_tail_is_the_last_scale():
    assert with_tail({"loss": 1, "a_10": 3, "a_09": 2})["a_tail"] == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"width": 20}, "multiple of 8"),
        ({"labels": "index", "tokenizer": {}}, r"2\^32 classes"),
        ({"labels": "index", "bit_reduction": "sum"}, "no effect"),
        ({"ratios": [1.1]}, "Choose from: 0.333"),
        ({"sampling": {"ratio": 4}}, "model.sampling.ratio has 4"),
        ({"sampling": {"size": 5}}, "model.sampling.size=5 .* 1, 2, 4, 6"),
        ({"text_cache": False}, "no effect"),
        ({"tokenizer": {"groups": 5}}, "does not divide"),
        ({"tokenizer": {"encoder_mult": [1]}}, "same number of levels"),
        ({"tokenizer": {}}, "dataset.image_size=4 .* 16, 32, 64, 96"),
    ],
)
def test_settings_that_cannot_work_are_refused(changes, message):
    with pytest.raises(UsageError, match=message):
        small(**changes).check({"image_size": [4, 4], "channels": 3})


def test_the_tokenizer_skips_scales_for_a_whole_batch_but_never_the_last():
    model, image = BitTokenizer(), np.zeros((3, 512, 512, 3), np.uint8)

    def kept(mode, step=0):
        return model.prepare({"image": image}, Draws(0, mode, step, np.arange(3)), mode)["keep"]

    keep = np.stack([kept("train", step) for step in range(100)])
    assert keep.shape == (100, 3, 20) and keep[..., -1].all() and (keep == keep[:, :1]).all()
    assert keep[..., :-1].mean() == pytest.approx(0.5, abs=0.05)
    assert kept("eval").all() and kept("transformer")[0].sum() == 10


def test_mixed_sizes_give_a_step_one_size_on_every_rank():
    model = BitTokenizer(sizes=((32, 4), (64, 1)))
    source, seen = model.prepare_data(Twemoji().open()).train, set()
    for step in range(8):
        rows = np.arange(2)
        whole, part = (
            source.read(r, Draws(0, "train", step, 2 * step + r)) for r in (rows, rows[1:])
        )
        np.testing.assert_array_equal(part["image"], whole["image"][1:])
        seen.add(whole["image"].shape)
    assert seen == {(2, 4, 32, 32, 3), (2, 1, 64, 64, 3)}
