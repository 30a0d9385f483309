"""Muon against torch's and Optax's own, and its choice of parameters."""

import json
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import linen, nnx
from torch import nn

from commands import BACKENDS, assert_same, toy, train
from references import Bench
from twinstep import Definition, UsageError
from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.matrices import MatrixAxes
from twinstep.contracts.optimization import ModuleSpec
from twinstep.training.muon_parameters import output_weights
from twinstep_jax.linen import LinenModule
from twinstep_jax.twin import Twin
from twinstep_lightning.muon import matrices

SHAPES = {"tall": (48, 16), "wide": (16, 48), "conv": (24, 2, 3, 3), "head": (4, 16)}
HIDDEN = "tall", "wide", "conv"
LR, DECAY = 0.02, 0.1
RNG = np.random.default_rng(0)
FIRST = {name: RNG.standard_normal(shape, np.float32) / 10 for name, shape in SHAPES.items()}
SLOPES = [{n: RNG.standard_normal(s, np.float32) for n, s in SHAPES.items()} for _ in range(5)]
SYSTEM = pytest.mark.system


def to_flax(array):
    return array.transpose(*range(2, array.ndim), 1, 0)


@dataclass(frozen=True, kw_only=True)
class Layers(Definition):
    """Real layers, whose gradients are the batch in torch's layout."""

    def flax(self, facts, rngs):
        class Twin(nnx.Module):
            def __call__(self, batch, knobs):
                terms = (getattr(self, n).kernel[...] * to_flax(batch[n][0]) for n in SHAPES)
                return {"loss": sum(each.sum() for each in terms)}

        twin, options = Twin(), {"use_bias": False, "rngs": rngs}
        for name, (out, into, *size) in SHAPES.items():
            layer = (
                nnx.Conv(into, out, size, **options) if size else nnx.Linear(into, out, **options)
            )
            setattr(twin, name, layer)
        return twin

    def torch(self, facts):
        class Twin(nn.Module):
            def forward(self, batch, knobs):
                return {"loss": sum((getattr(self, n).weight * batch[n]).sum() for n in SHAPES)}

        twin = Twin()
        for name, (out, into, *size) in SHAPES.items():
            layer = nn.Conv2d(into, out, size, bias=False) if size else nn.Linear(into, out, False)
            setattr(twin, name, layer)
        return twin


def layers_bench(backend, **optimizer):
    return Bench(
        backend,
        {},
        {f"{name}.weight": each for name, each in FIRST.items()},
        model={"_target_": f"{__name__}.Layers"},
        schedule={"batch_size": 1},
        optimizer={"name": "muon", "lr": LR, "weight_decay": DECAY, **optimizer},
    )


def ours(backend, folder, **optimizer):
    """Takes every step, and one between them that is not finite."""
    bench = layers_bench(backend, **optimizer)
    for slopes in [*SLOPES[:2], SLOPES[0] | {"head": FIRST["head"] * np.nan}, *SLOPES[2:]]:
        bench.step({name: each[None] for name, each in slopes.items()})
    state = bench.state(folder / backend)
    return {name: state[f"model/{name}.weight"] for name in SHAPES}


def torchs(adamw_lr=LR, **options):
    weights = {n: nn.Parameter(torch.tensor(each).flatten(1)) for n, each in FIRST.items()}
    muon = torch.optim.Muon([weights[n] for n in HIDDEN], LR, DECAY, **options)
    adamw = torch.optim.AdamW([weights["head"]], adamw_lr, (0.9, 0.95), weight_decay=DECAY)
    for slopes in SLOPES:
        for name, weight in weights.items():
            weight.grad = torch.tensor(slopes[name]).flatten(1)
        muon.step()
        adamw.step()
    return {name: each.detach().numpy().reshape(SHAPES[name]) for name, each in weights.items()}


def optaxs(**options):
    numbers = optax.contrib.MuonDimensionNumbers
    axes = {"tall": numbers(), "wide": numbers(), "conv": numbers((0, 1, 2), 3)}
    muon = optax.contrib.muon(LR, weight_decay=DECAY, muon_weight_dimension_numbers=axes, **options)
    weights = {name: jnp.array(to_flax(FIRST[name])) for name in HIDDEN}
    state, update = muon.init(weights), jax.jit(muon.update)
    for slopes in SLOPES:
        change, state = update({n: to_flax(slopes[n]) for n in HIDDEN}, state, weights)
        weights = optax.apply_updates(weights, change)
    return {n: np.transpose(a, (-1, -2, *range(a.ndim - 2))) for n, a in weights.items()}


def gap(found, expected):
    """The largest error of a weight, as a share of how far that weight has moved."""
    norm = np.linalg.norm
    worst = max(norm(found[n] - a) / norm(a - FIRST[n]) for n, a in expected.items())
    print(f"gap: {worst:.1e}")
    return worst


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, {}),
        pytest.param(
            {"nesterov": False, "momentum": 0.8, "scale": "match_rms_adamw", "adamw_lr": 1e-3},
            {
                "nesterov": False,
                "momentum": 0.8,
                "adjust_lr_fn": "match_rms_adamw",
                "adamw_lr": 1e-3,
            },
            marks=SYSTEM,
        ),
    ],
)
def test_muon_is_torchs_but_for_its_rounding(backend, settings, options, tmp_path, monkeypatch):
    found = ours(backend, tmp_path, muon=settings)
    assert gap(found, torchs(**options)) < 0.03
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    assert gap(found, torchs(**options)) < 2e-5


@SYSTEM
def test_muon_in_bf16_rounds_as_torchs_does(backend, tmp_path):
    found = ours(backend, tmp_path, muon={"precision": "bf16"})
    # One value that rounds the other way changes all later roundings.
    assert gap(found, torchs()) < 0.03
    assert 1e-3 < gap(found, ours(backend, tmp_path / "fp32")) < 0.03


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"bias_correction": True}, {}),
        pytest.param(
            {"nesterov": False, "scale": "match_rms_adamw", "steps": 3, "coefficients": [3, -4, 2]},
            {"nesterov": False, "consistent_rms": 0.2, "ns_steps": 3, "ns_coeffs": (3, -4, 2)},
            marks=SYSTEM,
        ),
    ],
)
def test_muon_in_fp32_is_optaxs(backend, settings, options, tmp_path):
    assert gap(ours(backend, tmp_path, muon=settings), optaxs(**options)) < 2e-5


@SYSTEM
def test_the_defaults_agree_on_both_backends_and_are_near_optaxs(tmp_path):
    one, other = (ours(backend, tmp_path) for backend in BACKENDS)
    assert gap(one, other) < 2e-5
    assert gap(one, optaxs()) < 0.1


@SYSTEM
def test_shards_and_the_other_backend_continue_to_the_same_result(backend, trained, tmp_path):
    """The toy's hidden width divides among no number of devices."""
    muon = "optimizer={name:muon,decay_to:initial}", "model.poisoned=[3,9]"
    whole = trained(*toy("backend=jax", *muon, experiment="toy_gan"))
    other = ({*BACKENDS} - {backend}).pop()
    train(tmp_path / "run", *toy(f"backend={other}", *muon, "run.stop_at=6", experiment="toy_gan"))
    sharded = f"backend={backend}", "backend={devices:2,sharding:fsdp}"
    assert_same(train(tmp_path / "run", *toy(*sharded, *muon, experiment="toy_gan")), whole, 2e-5)


def assigned(**muon):
    plan = layers_bench("lightning", muon=muon).trainer._optimization
    return {
        n.removesuffix(".weight")
        for g in plan.groups
        for n in g.parameters
        if g.rule.name == "muon"
    }


def test_patterns_override_the_choice():
    assert assigned(include=["head"], exclude=["conv"]) == {"tall", "wide", "head"}
    with pytest.raises(UsageError, match=r"no hidden .* optimizer\.muon\.include"):
        assigned(exclude=list(HIDDEN))
    with pytest.raises(UsageError, match=r"both select head\.weight"):
        assigned(include=["head"], exclude=["h*"])


def test_a_group_without_matrices_keeps_its_own_rate_and_cannot_ask_for_muon(tmp_path):
    def grouped(include=(), **group):
        groups = {"last": {"parameters": "head", **group}}
        return ours("lightning", tmp_path, muon={"adamw_lr": 1, "include": include}, groups=groups)

    assert gap(grouped(lr=1e-3), {"head": torchs(adamw_lr=1e-3)["head"]}) < 1e-4
    with pytest.raises(UsageError, match=r"groups\.last: muon has no hidden"):
        grouped(name="muon")
    with pytest.raises(UsageError, match="'head' matches no matrix that muon could train"):
        grouped(name="sgd", include="head")


@pytest.mark.parametrize(
    ("layers", "outputs"),
    [
        ("0 2 10", "10"),
        ("conv1 conv2 fc1 fc2", "fc2"),
        ("Conv_0 Conv_1 Dense_0 Dense_1", "Dense_1"),
        ("conv1 layer1.0.conv1 layer1.0.conv2 fc", "fc"),
        ("layers.0 layers.1 out", "out"),
        ("attention.query attention.out fc1 fc2", "fc2"),
        ("features.0 features.3 classifier.0 classifier.3", "classifier.3"),
        ("h.0.attn.out h.0.mlp.fc1 h.0.mlp.fc2 lm_head", "lm_head"),
        ("blocks.0.heads.0.query blocks.0.out blocks.0.mlp.0 blocks.0.mlp.2", ""),
    ],
)
def test_output_layers_are_known_by_their_names(layers, outputs):
    shapes = {f"{n}.weight": (4,) * (4 if "conv" in n.lower() else 2) for n in layers.split()}
    axes = {name: MatrixAxes.outputs_first(len(shape)) for name, shape in shapes.items()}
    found = output_weights(ModuleSpec(shapes, {}, frozenset(), matrices=axes), ())
    assert found == {f"{name}.weight" for name in outputs.split()}


def sides(shapes, found):
    """The outputs and inputs of each weight's matrices."""
    return {
        name: tuple(np.prod([shapes[name][n] for n in side]) for side in axes)
        for name, axes in found.items()
    }


def test_torchs_layers_are_read_from_inputs_to_outputs_and_embeddings_are_left_out():
    layers = {"words": nn.Embedding(9, 4), "tied": nn.Linear(4, 9), "norm": nn.LayerNorm((2, 4))}
    layers |= {"up": nn.ConvTranspose1d(4, 6, 3), "attention": nn.MultiheadAttention(4, 2)}
    model = nn.ModuleDict(layers)
    model.tied.weight = model.words.weight
    assert sides({n: p.shape for n, p in model.named_parameters()}, matrices(model)) == {
        "up.weight": (6, 12),
        "attention.in_proj_weight": (12, 4),
        "attention.out_proj.weight": (4, 4),
    }


def test_flaxs_heads_are_flattened_and_scanned_layers_stay_apart():
    class Inner(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dense(3)(linen.DenseGeneral(7, (-2, -1))(linen.DenseGeneral((2, 3))(x)))

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.words, self.heads = (
                nnx.Embed(9, 4, rngs=rngs),
                nnx.LinearGeneral(4, (2, 3), rngs=rngs),
            )
            keys = jax.random.split(rngs(), 5)
            self.out = nnx.vmap(lambda key: nnx.Linear(4, 6, rngs=nnx.Rngs(key)))(keys)
            self.inner = LinenModule(Inner(), rngs, jnp.ones((1, 4)))

    spec = Twin(Model, BackendConfig()).module_spec
    assert sides(spec.parameters, spec.matrices) == {
        "heads.kernel": (6, 4),
        "out.weight": (6, 4),
        "DenseGeneral_0.kernel": (7, 6),
        "DenseGeneral_1.kernel": (6, 4),
        "Dense_0.weight": (3, 7),
    }
    assert output_weights(spec, ()) == {"heads.kernel"}


@SYSTEM
def test_plan_counts_the_whole_matrices_that_a_shard_orthogonalises(twinstep):
    wide = "backend={name:lightning,devices:8,sharding:fsdp}", "model={width:512,hidden:512}"
    muon, adamw = (
        json.loads(twinstep("plan", *toy(*wide, f"optimizer.name={name}"), "--json"))["memory"]
        for name in ("muon", "adamw")
    )
    matrix = 512 * 512 * 4
    assert muon["working"] > 5 * matrix > adamw["working"]
    assert muon["optimizer"] < 0.55 * adamw["optimizer"]
