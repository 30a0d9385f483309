import math

import numpy as np
import pytest

from references import Bench, assert_close
from twinstep import UsageError
from twinstep.config.composer import Composer
from twinstep.model.initial import initial_values
from twinstep.model.plain import as_definition
from twinstep.schedule.timeline import Timeline
from twinstep_zoo.splice import SpliceCnn, SpliceTransformer

PARAMETERS = {
    "paper_80": 93_251,
    "paper_400": 185_187,
    "paper_2000": 359_043,
    "paper_10000": 696_739,
    "port_80": 92_355,
    "port_400": 184_291,
    "port_2000": 358_147,
    "port_10000": 695_843,
    "transformer": 498_627,
    "perceiver": 498_627,
    "transformer_2": 548_611,
    "hybrid": 869_251,
}


def shapes(model, window=5000):
    import torch

    with torch.device("meta"):
        return {n: tuple(p.shape) for n, p in model.torch({"window": window}).named_parameters()}


def drawn(model, window=5000):
    return {n: each.read() for n, each in initial_values(model, shapes(model, window), 0).items()}


@pytest.mark.parametrize("preset", PARAMETERS)
def test_presets_have_the_published_sizes_and_rates(preset):
    from twinstep_jax.modules import parameter_shapes

    files = "dataset.fasta=hg19.fa", "dataset.annotation=table.txt"
    config = Composer().config([f"+experiment=splice_{preset}", *files])
    model = as_definition(config.model)
    assert sum(map(math.prod, shapes(model).values())) == PARAMETERS[preset]
    assert parameter_shapes(lambda rngs: model.flax({"window": 5000}, rngs)) == shapes(model)
    timeline = Timeline(config.schedule, config.optimizer, {}, lambda: 7)
    rates = [timeline.at(step).knobs["lr"] for step in range(timeline.steps)]
    assert rates == pytest.approx([1e-3 * 0.5 ** max(0, t // 7 - 5) for t in range(70)])


def test_initial_values_have_the_published_spread():
    conv = "trunk.units.0.conv1.weight"
    paper, port = (drawn(SpliceCnn(context=80, variant=each))[conv] for each in ("paper", "port"))
    assert np.abs(paper).max() == pytest.approx(math.sqrt(6 / (2 * 32 * 11)), rel=0.01)
    assert port.std() == pytest.approx(1 / math.sqrt(32 * 11), rel=0.03)
    values = drawn(SpliceTransformer(context=80, blocks=2))
    deviations = {"pos_embedding": 1 / 8, "blocks.1.attention.out.weight": 1 / 8}
    deviations |= {"blocks.0.mlp_in.weight": 0.02, "blocks.1.mlp_out.weight": 0.01}
    assert {name: values[name].std() for name in deviations} == pytest.approx(deviations, rel=0.04)


@pytest.mark.system
def test_a_deep_perceiver_agrees_across_backends_and_drops_out_only_in_training():
    settings = {"context": 8, "width": 8, "blocks": 2, "perceiver": True, "dropout": 0.5}
    rng = np.random.default_rng(0)
    weights = {
        n: rng.normal(0, 0.5, a.shape).astype("f")
        for n, a in drawn(SpliceTransformer(**settings), 12).items()
    }
    batch = {"sequence": np.eye(4, dtype="b")[rng.integers(4, size=(2, 20))]}
    batch["labels"] = np.eye(3, dtype="b")[rng.integers(3, size=(2, 12))]
    model, losses = {"_target_": "twinstep_zoo.splice.SpliceTransformer", **settings}, []
    for backend in ("jax", "lightning"):
        bench = Bench(backend, {"window": 12}, weights, model=model, optimizer={"lr": 0})
        first, second, again = (bench.step(batch, step)["loss"] for step in (0, 1, 0))
        assert first == again != second
        losses.append(bench.evaluate(batch)["loss"])
    assert_close(*losses)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["model.context=100"], r"model.context=100 is none of \[80, 400, 2000, 10000\]"),
        (["model.kernel_sizes=[3]", "model.dilations=[2]"], "Use model.context=8"),
        (["model.kernel_sizes=[4]", "model.dilations=[1]"], "should all be odd"),
        (["model=splice_transformer", "model.heads=5"], "model.heads=5 does not divide"),
    ],
)
def test_impossible_settings_are_refused(overrides, cause):
    with pytest.raises(UsageError, match=cause):
        Composer().config(["+experiment=splice", *overrides])
