"""A Flax Linen module trains as it would in a loop of its own."""

import jax
import numpy as np
import optax
import pytest

import twinstep
from commands import PROJECT, assert_same, stranger, train
from twinstep.config.composer import Composer
from twinstep.errors import UsageError
from twinstep.experiment.stages import Experiment

system = pytest.mark.system
SGD = "optimizer=sgd", "optimizer.lr=0.05"


def linen(name, *overrides):
    return stranger("backend=jax", f"model._target_=linen_models.{name}", *overrides)


def experiment(arguments):
    return Experiment(Composer([str(PROJECT)]).config(arguments[1:]))


def load(run):
    return twinstep.load_flax(run.path, config_dir=PROJECT)


@system
def test_the_losses_and_statistics_are_those_of_a_handwritten_loop(trained):
    arguments = linen("Compact", *SGD)
    start, run = load(trained(*arguments, "run.stop_at=1")), trained(*arguments)
    module, variables, optimizer = start.module, start.variables, optax.sgd(0.05)
    parameters, losses = variables.pop("params"), []

    @jax.jit
    def step(parameters, state, batch):
        def loss_of(parameters):
            given = {"params": parameters, **state}
            outputs, moved = module.apply(given, batch, train=True, mutable=list(state))
            return outputs["loss"].mean(), moved

        (loss, state), gradients = jax.value_and_grad(loss_of, has_aux=True)(parameters)
        updates, _ = optimizer.update(gradients, optimizer.init(parameters))
        return optax.apply_updates(parameters, updates), state, loss

    same = experiment(arguments)
    for number in range(1, 12):
        parameters, variables, loss = step(parameters, variables, same.train_batches()[number])
        losses.append(loss)
    np.testing.assert_allclose(run.curve()[1:], losses, atol=1e-6)
    expected = {"params": parameters, **variables}
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, 0, 1e-6), load(run).variables, expected
    )
    assert expected["counters"]["calls"] == 12
    held_out = same.data.val.stack(np.arange(41))
    loss = module.apply(expected, held_out, train=False)["loss"].mean().item()
    assert run.summary["metrics"]["eval/loss"] == pytest.approx(loss, abs=1e-6)


def test_tensors_have_torchs_names_and_layouts():
    spec = experiment(linen("Compact")).module_spec
    assert spec.parameters["Dense_0.weight"] == (8, 4)
    assert {*spec.statistics} == {
        "BatchNorm_0.running_mean",
        "BatchNorm_0.running_var",
        "counters.calls",
    }


@system
def test_sharding_changes_nothing(trained):
    sharded = trained(*linen("Compact", *SGD, "backend.devices=2", "backend.sharding=fsdp"))
    assert_same(sharded, trained(*linen("Compact", *SGD)), 1e-5)


@system
def test_bf16_reaches_layers_that_have_no_dtype(trained):
    rounded, exact = (
        trained(*linen("Compact", *SGD, *p)) for p in (["backend.precision=bf16"], [])
    )
    assert 1e-4 < abs(rounded.curve() - exact.curve()).max() < 0.05


@system
def test_streams_knobs_and_modes_survive_accumulation_and_resumption(trained, tmp_path):
    arguments = linen("WithSetup", "backend.microbatches=2", "backend.precision=bf16")
    run = trained(*arguments)
    metrics = run.summary["metrics"]
    assert metrics["eval/dropped"] == 0 < 0.3 < run.curve("train/dropped").mean() < 0.7
    assert len(set(run.curve("train/noise"))) == 12
    assert run.curve("train/gap").min() > 0
    assert metrics["train/gain"] == 2
    train(tmp_path / "run", *arguments, "run.stop_at=5")
    assert_same(train(tmp_path / "run", *arguments), run)


@system
def test_a_frozen_norm_uses_its_stored_statistics(trained):
    frozen = "+schedule.phases.main.freeze=[BatchNorm_0,Dense_0]"
    arguments = linen("Compact", frozen, "optimizer.lr=0")
    run = trained(*arguments)
    model, batch = load(run), experiment(arguments).train_batches()[3]
    assert not run.weights()["BatchNorm_0.running_mean"].any()
    assert run.curve()[3] == pytest.approx(model(batch)["loss"].mean().item(), abs=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["OwnMode"], "cannot be told whether it is training"),
        (["WithSetup", "model.deterministic=true"], "model.deterministic is not a setting"),
        (["Compact", "backend.activation_checkpointing=true"], "nn.remat"),
    ],
)
def test_what_cannot_be_honoured_is_refused(arguments, message):
    with pytest.raises(UsageError, match=message):
        experiment(linen(*arguments)).module_spec  # noqa: B018
