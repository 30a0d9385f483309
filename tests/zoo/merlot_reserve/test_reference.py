import functools
import math

import numpy as np
import pytest
from einops import rearrange

from references import Bench, Reference, weighted
from twinstep.config.composer import Composer
from twinstep.config.fields import fields_of
from twinstep.config.serialization import to_dict
from twinstep.contracts.tensors import Lazy
from twinstep.schedule.timeline import Timeline
from twinstep_zoo.merlot_reserve import MerlotReserve
from twinstep_zoo.merlot_reserve.data.spectrogram import log_mel
from twinstep_zoo.merlot_reserve.examples.routing import route, route_prompts
from twinstep_zoo.merlot_reserve.released import canonical_name, canonical_weights
from twinstep_zoo.merlot_reserve.settings import CLIPS, LOSSES, SPAN_STREAMS
from twinstep_zoo.merlot_reserve.zero_shot import LOGIT_SCALE

pytestmark = pytest.mark.reference
REFERENCE = Reference("merlot_reserve")
CASE = REFERENCE.json
RELEASED, COMPONENTS = REFERENCE.tensors("weights"), REFERENCE.tensors("components")
WEIGHTS = canonical_weights(RELEASED)
THEIRS = CASE["config"]["model"] | CASE["config"]["data"]
SETTINGS = {key: value for key, value in THEIRS.items() if key in fields_of(MerlotReserve)} | {
    "output_grid": tuple(THEIRS["output_grid"]),
    "span_group_size": CASE["examples_per_device"],
    "clean_negatives": False,
}
MODEL = MerlotReserve(**SETTINGS)
WHOLE_UP_TO, THINNED_BY = 256, 29


def close(found, expected, tolerance, name=""):
    assert np.shape(found) == np.shape(expected), name
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, err_msg=name)


@functools.cache
def streams():
    batch = {n: a.reshape(-1, *a.shape[2:]) for n, a in REFERENCE.tensors("batch").items()}
    rows, columns = MODEL.output_grid
    images = rearrange(batch["images"], "b (s h w) v -> b s h w v", h=rows, w=columns)
    clips = rearrange(batch["audio_clips"], "b (n f) v -> b n f v", n=MODEL.clips)
    return batch | {"images": images.astype(np.float32), "audio_clips": clips.astype(np.float32)}


def published():
    """The shipped preset, with the case's numbers."""
    s = CASE["config"]["optimizer"]
    return Composer().config(
        [
            "+experiment=merlot_reserve_base",
            "dataset=slideshow",
            f"schedule.steps={s['num_train_steps']}",
            f"schedule.batch_size={len(streams()['images'])}",
            f"schedule.phases.warmup.length={s['num_warmup_steps']}",
            f"schedule.phases.train.knobs.lr.to={s['final_lr_scale']}",
            f"optimizer.name={'adam_bf16' if s['use_bfloat16_adam'] else 'adamw'}",
            f"optimizer.lr={s['learning_rate']}",
            f"optimizer.weight_decay={s['weight_decay_rate']}",
            f"optimizer.betas=[{s['beta_1']},{s['beta_2']}]",
            f"optimizer.eps={s['eps']}",
            f"optimizer.bias_correction={s['do_bias_correction']}",
        ]
    )


def bench_of(backend, **config):
    model = {"_target_": "twinstep_zoo.merlot_reserve.MerlotReserve", **SETTINGS}
    return Bench(backend, {}, WEIGHTS, model=to_dict(model), **config)


def as_stored(released_name, canonical):
    """Back in the released layout, flat, and thinned as `training.safetensors` is."""
    flat = (canonical.T if released_name.endswith("kernel") else canonical).ravel()
    return flat if flat.size <= WHOLE_UP_TO else flat[::THINNED_BY]


def assert_metrics(found, expected):
    for name, value in expected.items():
        close(found[name.lstrip("_")], value, 1e-4, name)


def run_twin(backend, function, *batches):
    weights = {name: Lazy.of(each) for name, each in WEIGHTS.items()}
    if backend == "lightning":
        import torch

        from twinstep_lightning.modules import filled

        module = filled(lambda: MODEL.torch({}), weights).requires_grad_(False)
        batches = [{name: torch.tensor(a) for name, a in each.items()} for each in batches]
    else:
        from flax import nnx

        from twinstep_jax.modules import filled

        module, function = filled(lambda rngs: MODEL.flax({}, rngs), weights), nnx.jit(function)
    return {name: np.asarray(each) for name, each in function(module, *batches).items()}


def test_outputs_match(backend):
    def outputs(module, batch):
        found = module.pairs(batch, {}) | module(batch, {})
        for name, key in {"vision": "images", "audio": "audio_clips"}.items():
            own = batch[key][: CASE["examples_per_device"]]
            encoded = getattr(module, f"{name}_encoder")(own.reshape(-1, *own.shape[2:]))
            found[f"{name}/cls"], found[f"{name}/pooled"] = encoded
        return found | {"joint": module.head(module.encode(batch)[0][0])}

    batch, devices = weighted(route(MODEL, streams())), CASE["devices"]
    found = run_twin(backend, outputs, batch)
    joint = (
        found["joint"].reshape(*batch["label"][0].shape, -1) * (batch["label"][0] >= 0)[..., None]
    )
    firsts = np.cumsum([streams()[name].shape[1] for name in SPAN_STREAMS])
    for name, each in zip(
        (*SPAN_STREAMS, "audio_text_matching"), np.split(joint, firsts), strict=True
    ):
        found[f"joint/{name}"] = each
    found["span_selected"] = found["span_selected"] % (batch["span_at"].size // devices)
    found["stuff_to_span/sources"] = found["span_stream"]
    for name, expected in REFERENCE.tensors("outputs").items():
        per_device = name.startswith((*LOSSES, "span_"))
        ours = (
            found[name].reshape(devices, -1, *found[name].shape[2:]) if per_device else found[name]
        )
        close(ours, expected, 2e-5, name)
    assert_metrics({name: each.mean() for name, each in found.items()}, CASE["metrics"])


def test_gradients_match(backend, tmp_path):
    # After one step from rest, SGD's momentum is the gradient.
    bench = bench_of(backend, optimizer={"name": "sgd", "momentum": 0.5, "lr": 0})
    shapes = bench.trainer.module_spec.parameters
    assert sum(map(math.prod, shapes.values())) == CASE["parameter_count"]
    found = bench.step(route(MODEL, streams()))
    assert found["grad_norm"] == pytest.approx(CASE["grad_norm"], rel=1e-4)
    close(found["loss"], np.mean(CASE["loss_per_device"]), 1e-4)
    state, training = bench.state(tmp_path / "state"), REFERENCE.tensors("training")
    for name in RELEASED:
        gradient = state[f"optimizer/momentum_buffer/{canonical_name(name)}"]
        tolerance = 1e-6 + 1e-4 * np.abs(gradient).max()
        close(as_stored(name, gradient), training[f"grad/{name}"], tolerance, name)


def test_training_steps_match(backend, tmp_path):
    config = published()
    bench = bench_of(
        backend, schedule=to_dict(config.schedule), optimizer=to_dict(config.optimizer)
    )
    for step, expected in enumerate(CASE["steps"]):
        assert_metrics(bench.step(route(MODEL, streams()), step), expected)
    state, training = bench.state(tmp_path / "state"), REFERENCE.tensors("training")
    for name in RELEASED:
        found = as_stored(name, state[f"model/{canonical_name(name)}"])
        close(found, training[f"after/{name}"], 2e-4, name)


def test_what_has_two_axes_in_the_released_layout_decays():
    from twinstep.model.names import select

    spared = select(WEIGHTS, published().optimizer.no_decay, "no_decay")
    assert spared == {canonical_name(name) for name, each in RELEASED.items() if each.ndim < 2}


def test_rates_match():
    config = published()
    timeline = Timeline(config.schedule, config.optimizer, {}, int)
    rates = [timeline.at(step).knobs["lr"] for step in range(len(CASE["learning_rates"]))]
    close(rates, CASE["learning_rates"], 1e-9)


def test_adam_matches(backend, tmp_path):
    from slopes import slopes_bench

    def part(kind):
        return {name: COMPONENTS[f"adam/{name}/{kind}"] for name in ("matrix", "vector")}

    optimizer = to_dict(published().optimizer) | {"no_decay": ["vector"]}
    bench = slopes_bench(backend, part("initial"), optimizer=optimizer)
    slots = {"param": "model", "m": "optimizer/exp_avg", "v_code": "optimizer/exp_avg_sq_code"}
    for step, lr in enumerate(CASE["learning_rates"]):
        bench.step({name: each[step][None] for name, each in part("grad").items()}, lr=lr)
        state = bench.state(tmp_path / str(step))
        for kind, slot in slots.items():
            for name, expected in part(kind).items():
                found = state[f"{slot}/{name}"].astype(np.float32)
                close(found, expected[step], 1e-6, f"{kind} of {name} at step {step}")


@pytest.mark.parametrize("speed", [1, 2])
def test_spectrograms_match(speed):
    close(log_mel(COMPONENTS["mel/waveform"], speed), COMPONENTS[f"mel/speed{speed}"], 2e-5)


def test_zero_shot_scores_match(backend):
    given = {n.partition("/")[2]: a for n, a in COMPONENTS.items() if n.startswith("zero_shot/")}
    segments = min(3, MODEL.num_segments)
    batch = {
        "images": streams()["images"][:1, :segments],
        "audio_clips": streams()["audio_clips"][:1, : CLIPS * segments],
        "present": np.ones((1, segments), np.int32),
        "tokens": given["tokens"][None, None],
        "subsegment": given["subsegment"][None, None],
    }

    def vectors(module, prompts, labels):
        queries, labels = module.queries(prompts, {}), module.labels(labels, {})
        return {"queries": queries["vectors"][0], "label_vectors": labels["vectors"]}

    prompts = route_prompts(MODEL, batch, len(given["queries"]))
    found = run_twin(backend, vectors, prompts, {"text_spans": given["labels"]})
    for name, each in found.items():
        close(each, given[name], 2e-5, name)
    close(LOGIT_SCALE * found["queries"] @ found["label_vectors"].T, given["logits"], 1e-3)
