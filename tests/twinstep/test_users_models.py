"""A stranger's model gets the right numbers, or is refused with the cause."""

import json
import random
import shutil

import numpy as np
import pytest
import torch

import twinstep
from commands import PROJECT, Command, assert_same, stranger, train
from twinstep.config.composer import Composer
from twinstep.data.facts import storable
from twinstep.data.shuffling import Format1Seed, Format2Seed, shuffled
from twinstep.errors import UsageError
from twinstep.experiment.stages import Experiment
from twinstep.model.tensor_files import open_safetensors, write_safetensors

system = pytest.mark.system


def experiment(*overrides):
    return Experiment(Composer([str(PROJECT)]).config(["+experiment=stranger", *overrides]))


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=system)])
def test_a_scalar_loss_leaves_out_the_padding(backend, devices, trained):
    run = trained(*stranger("model.scalar=true", f"backend.devices={devices}", backend=backend))
    metrics = run.summary["metrics"]
    assert metrics["eval/examples"] == 41
    assert metrics["eval/loss"] == pytest.approx(metrics["eval/by_example"], rel=1e-6)


@system
@pytest.mark.parametrize("devices", [1, 2])
def test_no_piece_of_a_partial_batch_is_one_row_or_all_padding(devices, tmp_path):
    sizes = f"backend.devices={devices}", "schedule.batch_size=20"
    run = train(tmp_path / "run", *stranger("model._target_=habits_torch.Masked", *sizes))
    metrics = run.summary["metrics"]
    assert metrics["eval/loss"] == pytest.approx(metrics["eval/by_example"], rel=1e-6)


def test_a_column_called_weight_is_announced():
    with pytest.warns(UserWarning, match="'weight' weights each example's loss"):
        batch = experiment("dataset.extra=weight", "dataset.value=2").train_batches()[0]
    assert (batch["weight"] == 2).all()


@pytest.mark.parametrize(("value", "message"), [("-1", "holds -1"), ("[1,2]", r"shape \(16, 2\)")])
def test_unfit_weights_are_refused(value, message):
    with pytest.raises(UsageError, match=message):
        experiment("dataset.extra=weight", f"dataset.value={value}").train_batches()[0]


def test_a_column_called_damaged_keeps_its_values():
    batch = experiment("dataset.extra=damaged", "dataset.value=2").train_batches()[0]
    assert (batch["damaged"] == 2).all()


@pytest.mark.parametrize("generator", ["python", "numpy", "torch"])
def test_a_random_split_is_one_division_and_follows_the_seed(generator):
    def held_out(seed):
        data = experiment(f"dataset.divide={generator}", f"seed={seed}").data
        assert sorted(data.train.items.order + data.val.items.order) == list(range(141))
        return data.val.items.order

    assert held_out(0) == held_out(0) != held_out(1)


def test_a_run_in_format_1_keeps_the_split_that_its_own_seeding_gave():
    config = experiment("dataset.divide=python").config
    random.seed(7)
    random.shuffle(expected := list(range(141)))
    random.seed(7)
    assert Experiment(config, format_version=1).data.train.items.order == expected[:-41]


@system
def test_a_split_is_seeded_although_the_dataset_is_what_imports_torch(tmp_path):
    command = "prepare", *stranger("dataset.divide=torch", backend="jax")
    first, second = (Command(*command, cwd=tmp_path, cold=True).wait().output for _ in range(2))
    assert "fingerprint" in first and first == second


def test_facts_become_plain_values_or_are_refused():
    facts = storable({"n": np.int64(3), "size": (4, 4), "weights": np.ones(2, np.float32)})
    assert json.dumps(facts) == '{"n": 3, "size": [4, 4], "weights": [1.0, 1.0]}'
    assert facts["size"] == (4, 4)
    with pytest.raises(UsageError, match=r"facts\['classes'\] holds \{1\}"):
        storable({"classes": {1}})


@pytest.mark.parametrize("size", [65_537, pytest.param(262_145, marks=system), 65_538])
def test_an_epoch_has_every_example_once(size):
    order = shuffled(np.arange(size), size, 0, "order", 0)
    assert np.array_equal(np.sort(order), np.arange(size))
    assert abs(np.corrcoef(order, np.arange(size))[0, 1]) < 0.02


@pytest.mark.parametrize("size", [65_538, 70_000, 131_073])
def test_neighbours_in_a_new_runs_order_are_unrelated(size):
    order = shuffled(np.arange(30_000), size, Format2Seed(0), "order", 0)
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.02


def test_a_run_in_format_1_keeps_its_order():
    order = shuffled(np.array([0, 1, 65_536]), 65_537, Format1Seed(0), "order", 0)
    assert order.tolist() == [11275, 32303, 11275]


@system
def test_jax_refuses_integers_that_it_would_wrap(twinstep):
    command = stranger("dataset.extra=time", f"dataset.value={2**31}", backend="jax")
    assert f"'time' holds {2**31}" in twinstep(*command, expect=2)


@system
def test_all_of_a_flax_modules_state_survives(trained, tmp_path):
    command = stranger("seed=3", backend="jax")
    run = trained(*command)
    assert run.weights()["calls"] == 12
    train(tmp_path / "run", *command, "run.stop_at=5")
    assert_same(train(tmp_path / "run", *command), run)

    def loss_of(export):
        module = twinstep.load_flax(export, config_dir=PROJECT)
        batch = experiment().data.val.stack(np.arange(41))
        return float(np.square(module.guess(batch["x"]) - batch["y"]).mean())

    expected = pytest.approx(run.summary["metrics"]["eval/loss"], rel=1e-5)
    assert loss_of(run.path / "export") == expected

    older = shutil.copytree(run.path / "export", tmp_path / "older")
    tensors, _ = open_safetensors(run.path / "export/model.safetensors")
    write_safetensors(older / "model.safetensors", {n: t for n, t in tensors.items() if "." in n})
    assert loss_of(older) == expected, "Format 1 stored no plain variable."


@system
def test_an_unsaved_random_tensor_is_drawn_again_or_its_loss_is_named(tmp_path):
    command = stranger("model._target_=habits_torch.Projected")
    run = train(tmp_path / "run", *command, "seed=3")
    module = twinstep.load_torch(run.path / "export", config_dir=PROJECT)
    batch = experiment().data.val.stack(np.arange(41))
    guesses = module.guess(torch.as_tensor(batch["x"])).detach().numpy()
    loss = np.square(guesses - batch["y"]).mean()
    assert loss == pytest.approx(run.summary["metrics"]["eval/loss"], rel=1e-5)

    command += [f"init_from={run.path}"]
    assert "Warning" not in train(tmp_path / "same", *command, "seed=3").output
    assert "projection is drawn at random" in train(tmp_path / "other", *command).output


@system
def test_flaxs_unsaved_random_array_is_named_under_another_seed(trained, tmp_path):
    source = trained(*stranger("seed=3", backend="jax")).path
    run = train(tmp_path / "run", *stranger(f"init_from={source}", backend="jax"))
    assert "offset is drawn at random" in run.output


@system
def test_assigning_to_a_bare_array_is_refused(twinstep):
    output = twinstep(*stranger("model.forgetful=true", backend="jax"), expect=2)
    assert "assigns to offset" in output


@system
def test_replicas_stay_equal_through_random_branches_and_buffers(twinstep, tmp_path):
    """Were the replicas to drift apart, the run's evaluation would not be that of its export."""
    habits = "model.skip=true", "model.centre=true", "optimizer.lr=0.1"
    run = train(tmp_path / "run", *stranger(*habits, "backend.devices=2"))
    assert run.output.count("updates buffers") == 1
    twinstep("eval", run.path, f"--config-dir={PROJECT}", "backend.devices=1", "-o", "scores")
    scores = json.loads((tmp_path / "scores/results.json").read_text())[0]["metrics"]
    assert scores["eval/loss"] == pytest.approx(run.summary["metrics"]["eval/loss"], rel=1e-5)
    alone = train(tmp_path / "alone", *stranger(*habits))
    np.testing.assert_allclose(run.weights()["centre"], alone.weights()["centre"], atol=1e-6)


@system
def test_fsdp_refuses_ranks_that_take_different_branches(twinstep):
    command = stranger("model.skip=true", "backend.devices=2", "backend.sharding=fsdp")
    assert "used different parameters" in twinstep(*command, expect=1)


@system
def test_ranks_that_call_different_batch_norms_are_refused_and_do_not_hang(twinstep):
    command = stranger("model._target_=habits_torch.Normed", "backend.devices=2")
    assert "Only some ranks called the batch norm blocks." in twinstep(*command, expect=1)


@system
def test_each_warning_is_shown_once_from_ranks_and_workers(twinstep):
    output = twinstep(*stranger("backend.devices=2"), env={"TROUBLE": "warn"})
    assert output.count("A planted warning") == output.count("A planted line") == 1
    assert output.count("Warning") == 2
    output = twinstep(*stranger("dataset.trouble=warn", "dataset.workers=2"))
    assert output.count("A planted warning") == 1


def test_an_ordinary_run_gives_no_warning(backend, trained):
    command = stranger("model.scalar=true", "backend.devices=1", backend=backend)
    assert "Warning" not in trained(*command).output


def test_a_lightning_module_whose_forward_takes_knobs_is_a_plain_module(tmp_path):
    (tmp_path / "dual.py").write_text(
        "import lightning\n"
        "class Net(lightning.LightningModule):\n"
        "    def forward(self, batch, knobs): ...\n"
        "    def training_step(self, batch): ...\n"
        "    def configure_optimizers(self): ...\n"
    )
    lines = "model._target_=dual.Net", "dataset._target_=stranger.Rows"
    config = Composer([tmp_path, PROJECT]).config(lines)
    assert (type(Experiment(config).model).__name__, config.optimizer.name) == (
        "PlainModule",
        "adamw",
    )
