"""`model=supervised` gives any network the right loss, metrics and predictions."""

import csv
import functools
import json
import runpy

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

import twinstep
from commands import PROJECT, assert_same
from twinstep.config.composer import Composer
from twinstep.contracts.outputs import reduce
from twinstep.contracts.trees import flattened
from twinstep.errors import UsageError
from twinstep.experiment.stages import Experiment
from twinstep.supervised import Supervised
from twinstep.supervised.columns import select
from twinstep.supervised.inputs import read_inputs
from with_trainer import PROJECTS

system = pytest.mark.system
RNG = np.random.default_rng(0)
SCORES, VALUES = RNG.normal(size=(2, 6, 12)).astype(np.float32)
LABELS = np.array([0, 3, -100, 11, 3, 7])
COMMON = f"--config-dir={PROJECT}", "model=supervised", "schedule.batch_size=8", "log.every=1"
CNNS = {"lightning": "networks.cnn", "jax": "linen_models.Cnn"}


@pytest.fixture(autouse=True)
def _project(monkeypatch):
    monkeypatch.syspath_prepend(PROJECT)


def measured(backend, scores, target, facts=None, **settings):
    """Returns the means of the outputs, each summed over two unequal parts of the batch."""
    identity = {"_target_": "flax.nnx.Dropout", "rate": 0.0} if backend == "jax" else None
    model = Supervised(network=identity or {"_target_": "torch.nn.Identity"}, **settings)
    if backend == "jax":
        module, adapter = model.flax(facts or {}, None)
        call, array = functools.partial(adapter.call, module, training=False), jnp.asarray
    else:
        call, array = model.torch(facts or {}).call, torch.as_tensor
    sums = []
    for rows in (slice(0, 2), slice(2, None)):
        batch = {name: array(each[rows]) for name, each in flattened((scores, target)).items()}
        weight = array(np.ones(len(scores[rows]), np.float32))
        sums.append(reduce(call("__call__", batch, {}), weight)[0])
    means = {n: float(sum(s[n][0] for s in sums) / sum(s[n][1] for s in sums)) for n in sums[0]}
    return model.summarise(means, "eval")


def of_torch(function, *arrays, **options):
    return pytest.approx(function(*map(torch.as_tensor, arrays), **options).item(), rel=1e-5)


def test_classes_get_accuracies_without_the_ignored(backend):
    kept = LABELS >= 0
    ranks = (-SCORES).argsort(1).argsort(1)[kept, LABELS[kept]]
    assert measured(backend, SCORES, LABELS[:, None]) == {
        "loss": of_torch(functional.cross_entropy, SCORES, LABELS),
        "accuracy": pytest.approx((ranks == 0).mean()),
        "top5_accuracy": pytest.approx((ranks < 5).mean()),
    }
    soft = torch.as_tensor(VALUES).softmax(1).numpy()
    assert measured(backend, SCORES, soft)["loss"] == of_torch(
        functional.cross_entropy, SCORES, soft
    )


@pytest.mark.parametrize("name", ["mse", "l1", "huber"])
def test_a_column_is_not_broadcast_against_a_row(backend, name):
    scores, target = SCORES[:, 0], VALUES[:, 0]
    assert measured(backend, scores[:, None], target, loss=name) == {
        "loss": of_torch(getattr(functional, f"{name}_loss"), scores, target),
        "mae": pytest.approx(abs(scores - target).mean()),
        "rmse": pytest.approx(np.square(scores - target).mean() ** 0.5),
    }


def test_binary_targets_may_be_whole_numbers(backend):
    target = VALUES > 0
    assert measured(backend, SCORES, target.astype(int), loss="binary_cross_entropy") == {
        "loss": of_torch(functional.binary_cross_entropy_with_logits, SCORES, 1.0 * target),
        "accuracy": pytest.approx(((SCORES > 0) == target).mean()),
    }


@pytest.mark.parametrize("target", ["CrossEntropyLoss", "functional.cross_entropy"])
def test_class_weights_give_the_mean_of_the_whole_batch(target):
    options = {"label_smoothing": 0.1, "ignore_index": 7}
    weight, labels = np.arange(1.0, 13, dtype=np.float32), abs(LABELS) % 12
    loss = {"_target_": f"torch.nn.{target}", "weight": weight.tolist(), **options}
    expected = of_torch(functional.cross_entropy, SCORES, labels, weight, **options)
    assert measured("lightning", SCORES, labels, loss=loss)["loss"] == expected


def test_a_function_is_a_loss(backend):
    loss = {"_target_": "networks.quartic", "_partial_": True, "scale": 2}
    expected = 2 * ((SCORES - VALUES) ** 4).mean()
    assert measured(backend, SCORES, VALUES, loss=loss)["loss"] == pytest.approx(expected)


def test_a_loss_of_optax():
    loss, labels = {"_target_": "optax.softmax_cross_entropy_with_integer_labels"}, LABELS % 12
    found = measured("jax", SCORES, labels, loss=loss)
    assert found["loss"] == of_torch(functional.cross_entropy, SCORES, labels)


@pytest.mark.parametrize(
    ("scores", "target", "settings", "message"),
    [
        (SCORES, VALUES[:, :1], {"loss": "mse"}, "element by element"),
        (SCORES[:, :1], VALUES[:, 0], {"loss": {"_target_": "networks.quartic"}}, "broadcast"),
        (SCORES[:, :1], LABELS, {}, "binary_cross_entropy"),
        (SCORES, VALUES[:, 0], {}, "whole numbers"),
        (SCORES, LABELS, {"facts": {"num_classes": 13}}, "the dataset has 13"),
        (SCORES, VALUES, {"loss": {"_target_": "torch.nn.L1Loss", "reduction": "sum"}}, "=sum"),
    ],
)
def test_what_would_be_wrong_is_refused(scores, target, settings, message):
    with pytest.raises(UsageError, match=message):
        measured("lightning", scores, target, **settings)


def test_no_column_is_left_out_in_silence():
    a, b, c = np.zeros((3, 2, 1))
    assert select({"id": a, "name": ["a", "b"], "wave": b, "y": c}, None, None).args[0] is b
    assert select({"input_ids": a, "mask": b, "labels": c}, None, None).kwargs.keys() == {
        "input_ids",
        "mask",
    }
    with pytest.raises(UsageError, match=r"model\.input=.*mask, x"):
        select({"x": a, "mask": b, "y": c}, None, None)


def test_the_error_names_the_networks_backend():
    overrides = ["model=supervised", "dataset=digits", "schedule.steps=1", "backend=lightning"]
    config = Composer([]).config([*overrides, "model.network._target_=flax.nnx.Sequential"])
    with pytest.raises(UsageError, match="Use backend=jax"):
        Experiment(config).check()


@pytest.mark.parametrize(
    ("arrays", "outcome"),
    [
        ({"x": np.ones((3, 4)), "y": np.ones(3)}, (3, 4)),
        ({"features": np.ones(4, ">i2")}, (1, 4)),
        ({"a": np.ones((3, 4)), "b": np.ones(3)}, "takes x"),
        ({"x": np.ones((4, 3))}, "trained on float32 of shape"),
        ({"x": np.ones((0, 4))}, "0 rows"),
        ({"x": np.full((1, 4), np.nan)}, "not finite"),
        ({"x": np.array([{}])}, "Pickles are never loaded"),
    ],
)
def test_arrays_are_fitted_to_the_training_data_or_refused(arrays, outcome, tmp_path):
    np.savez(path := tmp_path / "a.npz", **arrays)
    facts = {"batch_columns": {"x": ["float32", 4], "y": ["float32"]}}
    batches = read_inputs([str(path)], Supervised(network={"_target_": ""}), facts)
    if isinstance(outcome, str):
        with pytest.raises(UsageError, match=outcome):
            next(batches)
    else:
        np.testing.assert_array_equal(next(batches)[1]["x"], np.ones(outcome, "f4"), strict=True)


def test_one_example_may_lack_its_axis_of_one_channel(tmp_path):
    np.save(path := tmp_path / "a.npy", np.ones((4, 4)))
    facts = {"batch_columns": {"x": ["float32", 1, 4, 4], "y": ["int64"]}}
    ((_, columns),) = read_inputs([str(path)], Supervised(network={"_target_": ""}), facts)
    assert columns["x"].shape == (1, 1, 4, 4)


@system
def test_a_weighted_loss_is_the_same_when_sharded_and_accumulated(trained):
    arguments = *COMMON, "backend=lightning", "dataset._target_=networks.Tagged", "schedule.steps=6"
    arguments += "model.network._target_=networks.Tagger", "model.class_axis=-1", "optimizer=sgd"
    arguments += (
        "optimizer.lr=0.5",
        "model.loss={_target_:torch.nn.CrossEntropyLoss,weight:[1,2,7]}",
    )
    split = "backend.devices=2", "backend.sharding=fsdp", "backend.microbatches=2"
    assert_same(trained(*arguments, *split), whole := trained(*arguments), 1e-5)
    import networks

    network, data = twinstep.load_torch(whole.path, config_dir=PROJECT), networks.Tagged("val")
    assert type(network) is networks.Tagger
    logits = network(torch.as_tensor(data.x)).logits.mT
    expected = of_torch(functional.cross_entropy, logits, data.tags, np.float32([1, 2, 7]))
    assert whole.summary["metrics"]["eval/loss"] == expected


@system
def test_digits_are_learnt_and_predicted_from_pictures_and_arrays(
    backend, trained, twinstep, tmp_path
):
    arguments = *COMMON, f"backend={backend}", f"model.network._target_={CNNS[backend]}"
    arguments += "dataset=digits", "schedule.steps=150", "optimizer.lr=1e-2"
    run = trained(*arguments)
    assert (accuracy := run.summary["metrics"]["eval/accuracy"]) > 0.8
    config = Composer([str(PROJECT)]).config(arguments[1:])
    held_out = Experiment(config).raw_data.val.read(np.arange(360), None)
    np.save(tmp_path / "all.npy", held_out["image"][..., 0])
    (tmp_path / "=pictures").mkdir()
    Image.fromarray(held_out["image"][0, ..., 0]).convert("RGB").save(tmp_path / "=pictures/0.png")
    twinstep("predict", run.path, "=pictures", "all.npy", "-o", "out.csv", COMMON[0])
    picture, *rows = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert picture == rows[0] | {"input": "'=pictures/0.png"}
    assert np.mean([int(row["class"]) for row in rows] == held_out["label"]) == pytest.approx(
        accuracy
    )
    assert "FLOP" in twinstep("plan", *arguments)


@system
def test_a_network_of_nnx_layers_is_written_in_the_config(trained, twinstep, tmp_path):
    layers = "{_target_:flax.nnx.Linear,_args_:[4,8]},{_target_:flax.nnx.Dropout,rate:0.1}"
    layers += ",{_target_:flax.nnx.Linear,_args_:[8,1]}"
    network = f"model.network={{_target_:flax.nnx.Sequential,_args_:[{layers}]}}"
    run = trained(
        *COMMON, network, "model.loss=mse", "dataset._target_=stranger.Rows", "schedule.steps=4"
    )
    metrics, weights = run.summary["metrics"], run.weights()
    assert metrics["eval/rmse"] ** 2 == pytest.approx(metrics["eval/loss"])
    np.save(tmp_path / "x.npy", x := SCORES[:, :4])
    twinstep("predict", run.path / "export", "x.npy", "-o", "y.npz")
    hidden = x @ weights["0.weight"].T + weights["0.bias"]
    expected = hidden @ weights["2.weight"].T + weights["2.bias"]
    np.testing.assert_allclose(np.load(tmp_path / "y.npz")["outputs"], expected, atol=1e-6)


@system
def test_a_network_trains_on_a_datamodule_and_predicts_its_split(twinstep, tmp_path):
    own = f"--config-dir={PROJECTS}"
    model = "model=supervised", "model.network._target_=classifier.Dense", "optimizer.lr=0.02"
    data = "dataset._target_=classifier.Digits", "schedule.steps=10epochs"
    twinstep(own, *model, *data, "run.dir=run")
    twinstep("predict", "run", own, "--split=test", "-o", "test.npz")
    twinstep("eval", "run", own, "--split=test", "-o", "test")
    (scored,) = json.loads((tmp_path / "test/results.json").read_text())
    digits = runpy.run_path(PROJECTS / "classifier.py")["Digits"]()
    digits.setup()
    right = np.load(tmp_path / "test.npz")["classes"] == digits.parts[2][:][1].numpy()
    assert right.mean() == pytest.approx(scored["metrics"]["test/accuracy"])
    assert right.mean() > 0.8
