"""Presets, latent input, conversion, evaluation and prediction."""

import csv
import functools
import json
import math
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from commands import train
from references import Reference, assert_close
from twinstep.config.composer import Composer
from twinstep.data.digits import Digits
from twinstep_zoo.mae_resnet import MaeResNet
from twinstep_zoo.vae.source import read_shape, read_weights

SMALL = "+experiment=mae_resnet", "backend=lightning"


@pytest.mark.parametrize(
    ("preset", "total", "encoder"),
    [
        ("latent_256", 431_354_348, 340_216_832),
        ("latent_640", 2_687_866_604, 2_126_036_480),
        ("pixel_640", 2_689_069_992, 2_127_119_360),
    ],
)
def test_published_presets_have_the_published_sizes(preset, total, encoder, backend):
    config = Composer().config([f"+experiment=mae_resnet_{preset}", "dataset.root=imagenet"])
    definition, facts = config.model.build(), {"channels": 3, "num_classes": 1000}
    if backend == "jax":
        from twinstep_jax.modules import parameter_shapes

        shapes = parameter_shapes(functools.partial(definition.flax, facts))
    else:
        import torch

        with torch.device("meta"):
            shapes = {name: p.shape for name, p in definition.torch(facts).named_parameters()}
    sizes = {name: math.prod(shape) for name, shape in shapes.items() if name[:4] != "vae."}
    assert sum(sizes.values()) == total
    assert sum(size for name, size in sizes.items() if name.startswith("encoder.")) == encoder


def test_the_vae_encoder_matches_diffusers(vae, backend):
    import torch

    from twinstep_zoo.vae import flax_twin, torch_twin

    (model, folder), rng = vae, np.random.default_rng(0)
    image, noise = rng.random((2, 12, 16, 3), np.float32), rng.random((2, 6, 8, 4), np.float32)
    posterior = model.encode(torch.tensor(image).permute(0, 3, 1, 2).contiguous()).latent_dist
    mean, deviation = (each.permute(0, 2, 3, 1).numpy() for each in (posterior.mean, posterior.std))
    twin = flax_twin if backend == "jax" else torch_twin
    sample = twin.sampler(read_shape(str(folder)), read_weights(str(folder)))(image, noise)
    assert_close(sample, mean + deviation * noise)


def test_older_names_of_the_vaes_attention_are_understood(vae, tmp_path):
    file = "diffusion_pytorch_model.safetensors"
    older = {
        name.replace("to_q", "query").replace("to_out.0", "proj_attn"): each
        for name, each in load_file(vae[1] / file).items()
    }
    save_file(older, tmp_path / file)
    assert read_weights(str(tmp_path)).keys() == read_weights(str(vae[1])).keys()


def on_pictures(pictures, *overrides):
    data = "dataset=image_folder", f"dataset.root={pictures}", "dataset.image_size=16"
    return *SMALL, *data, "dataset.augment=false", "log.every=1", *overrides


@pytest.mark.system
def test_latents_train_online_and_from_a_cache(vae, pictures, twinstep, tmp_path):
    latent = on_pictures(pictures, f"model.vae={vae[1]}", "model.patch_size=2", "schedule.steps=10")
    online = train(tmp_path / "online", *latent, "model.input=online_latent")
    assert "vae (fixed)" in online.output
    assert not any(name.startswith("vae.") for name in online.weights() | online.weights("ema"))
    assert online.weights()["encoder.conv1.weight"].shape[1] == 4

    cache = "model.input=cached_latent", "model.latent_cache=cache"
    assert "Part 1/2 of" in twinstep("prepare", *latent, *cache, "--part=1/2")
    assert not list(tmp_path.glob("cache/latents/*/*/*.npy"))  # The only chunk falls to part 0.
    assert "Encoding" in twinstep("prepare", *latent, *cache)
    cached = train(tmp_path / "cached", *latent, *cache)
    assert "Encoding" not in cached.output
    # Another split is encoded for itself, and is not given the latents of `val`.
    output = twinstep("eval", cached.path, "--split=train", "model.latent_cache=cache")
    assert output.count("Encoding") and len(list(tmp_path.glob("cache/latents/*/val"))) == 2
    assert len(list(tmp_path.glob("cache/latents/*/train"))) == 1
    # The same model and masks, on other samples of the same posteriors.
    assert cached.curve()[0] == pytest.approx(online.curve()[0], rel=0.1)
    twinstep(
        "predict", cached.path / "export", pictures / "val/b", "backend=lightning", "-o", "x.npz"
    )
    assert np.isfinite(np.load(tmp_path / "x.npz")["features"]).all()


@pytest.mark.system
def test_online_latents_give_the_same_losses_on_both_backends(vae, pictures, trained):
    latent = on_pictures(
        pictures,
        f"model.vae={vae[1]}",
        "model.input=online_latent",
        "run.stop_at=3",
        "dataset.image_size=32",
    )
    sharded = trained(*latent, "backend={devices:2,sharding:fsdp}")
    jax = trained(*(each.replace("=lightning", "=jax") for each in latent))
    np.testing.assert_allclose(jax.curve(), sharded.curve(), rtol=1e-4)


def test_a_release_converts_and_gives_the_originals_logits(twinstep, tmp_path):
    from flax import serialization, traverse_util

    from twinstep.runs.weights import open_weights
    from twinstep_lightning.modules import filled

    reference = Reference("mae_resnet")
    case, io = reference.json["cases"]["wide"], reference.tensors("wide_io")
    stored = reference.tensors("wide_weights").items()
    weights = {name: np.resize(a, case["tiled_shapes"].get(name, a.shape)) for name, a in stored}
    tree = {"params": traverse_util.unflatten_dict(weights, sep="/")}
    (tmp_path / "ema_params.msgpack").write_bytes(serialization.msgpack_serialize(tree))
    settings = {key: value for key, value in case["model"].items() if key != "num_classes"}
    (tmp_path / "metadata.json").write_text(json.dumps({"model_config": settings}))
    twinstep("convert", "mae_resnet", "ema_params.msgpack", "-o", "export")

    import torch

    export = open_weights(str(tmp_path / "export"))
    definition = MaeResNet(**{k: v for k, v in export.card["model"].items() if k != "_target_"})
    module = filled(lambda: definition.torch(export.card["facts"]), export.raw)
    logits = module.classify({"image": torch.tensor(io["x"])}, {})["logits"]
    assert_close(logits.detach().numpy(), io["nomask/logits"])
    assert "name no dataset" in twinstep("eval", "export", expect=2)
    (tmp_path / "metadata.json").write_text(
        json.dumps({"model_config": settings | {"layers": [1] * 4}})
    )
    assert "do not fit" in twinstep("convert", "mae_resnet", ".", "-o", "other", expect=2)


@pytest.fixture
def classifier(trained, pictures):
    return trained(*on_pictures(pictures, "schedule.steps=60", "schedule.batch_size=16"))


@pytest.mark.system
def test_runs_shows_the_unmasked_accuracy(classifier, runs):
    header, _, line = (each.split() for each in runs(str(classifier.path)).splitlines()[1:4])
    unmasked = classifier.summary["metrics"]["eval_nomask/accuracy"]
    assert header[2] == "eval_nomask/accuracy" and "eval/accuracy" not in header
    assert float(line[2]) == pytest.approx(unmasked, 1e-4) and "never logged" not in runs.err


def results(folder):
    return [each["metrics"] for each in json.loads((folder / "results.json").read_text())]


@pytest.mark.system
def test_eval_repeats_a_runs_figures_from_run_checkpoint_or_export(classifier, twinstep, tmp_path):
    places = classifier.path, classifier.path / "checkpoints/60", classifier.path / "export"
    twinstep("eval", *places, "backend=lightning", "-o", "out")
    logged = {k: v for k, v in classifier.summary["metrics"].items() if k.startswith("eval")}
    for found in results(tmp_path / "out")[:3]:
        assert found == pytest.approx(logged, rel=1e-5)
    assert "has no effect here" in twinstep("eval", places[0], "optimizer.lr=1", expect=2)


@pytest.mark.system
def test_eval_and_predict_agree_on_any_backend_and_devices(
    classifier, pictures, backend, twinstep, tmp_path
):
    layout = f"backend={backend}", "backend.devices=2", "backend.sharding=fsdp"
    twinstep("eval", classifier.path, *layout, "-o", "out")
    logged = {k: v for k, v in classifier.summary["metrics"].items() if k.startswith("eval")}
    assert results(tmp_path / "out")[0] == pytest.approx(logged, rel=1e-4)
    twinstep("predict", classifier.path, pictures / "val/b", "-o", "one.npz")
    twinstep("predict", classifier.path, pictures / "val/b", "-o", "two.npz", *layout)
    assert_close(*(np.load(tmp_path / f"{name}.npz")["features"] for name in ("one", "two")))


@pytest.mark.system
def test_eval_on_other_data_keeps_the_runs_class_map(classifier, pictures, twinstep, tmp_path):
    for split in ("train", "val"):
        shutil.copytree(pictures / split / "c", tmp_path / "only" / split / "c")
    twinstep("eval", classifier.path, "dataset.root=only", "-o", "out")
    assert results(tmp_path / "out")[0]["eval_nomask/accuracy"] > 0.7
    shutil.copytree(tmp_path / "only/train/c", tmp_path / "only/train/new")
    assert "without these classes: new" in twinstep(
        "eval", classifier.path, "dataset.root=only", expect=2
    )


@pytest.mark.system
def test_predict_gives_classes_or_features(classifier, pictures, twinstep, tmp_path):
    assert "Using the EMA weights" in twinstep(
        "predict", classifier.path, pictures / "val", "-o", "c.csv"
    )
    rows = list(csv.DictReader((tmp_path / "c.csv").read_text().splitlines()))
    assert {row["class"] for row in rows} == {"'=", "b", "c"}
    right = [row["path"].split("/")[-2] == row["class"].lstrip("'") for row in rows]
    assert np.mean(right) == pytest.approx(
        classifier.summary["metrics"]["eval_ema_nomask/accuracy"]
    )
    twinstep("predict", classifier.path, rows[0]["path"], "-o", "f.safetensors", "--weights=raw")
    assert load_file(tmp_path / "f.safetensors")["layer1_mean_4"].shape == (1, 16, 8)


@pytest.mark.system
def test_a_probe_moves_only_the_classifier_and_a_finetune_the_encoder_too(trained, tmp_path):
    pretrained = trained(*SMALL, "schedule.steps=10")
    before = pretrained.weights("ema")
    for name, expected in {"probe": {"fc"}, "finetune": {"fc", "encoder"}}.items():
        arguments = f"+experiment=mae_resnet_{name}", *SMALL[1:], f"init_from={pretrained.path}"
        after = train(tmp_path / name, *arguments, "schedule.steps=10").weights()
        assert {
            n.split(".")[0] for n in after if not np.array_equal(after[n], before[n])
        } == expected


@pytest.mark.learn
def test_learns_the_digits(backend, runs, tmp_path):
    run = train(tmp_path / "run", "+experiment=mae_resnet", f"backend={backend}")
    metrics = run.summary["metrics"]
    assert runs("run").splitlines()[3].split()[2] == f"{metrics['eval_nomask/accuracy']:.5g}"
    data = Digits(zoom=2).open()
    training, held_out = (each.columns["image"] / 127.5 - 1 for each in (data.train, data.val))
    error_of_the_mean_image = np.square(held_out - training.mean(0)).mean()
    print(metrics["eval_nomask/accuracy"], metrics["eval/recon_loss"] / error_of_the_mean_image)
    assert metrics["eval_nomask/accuracy"] >= 0.96
    assert metrics["eval/recon_loss"] <= 0.6 * error_of_the_mean_image


@pytest.mark.learn
def test_learns_fashion_mnist(backend, tmp_path):
    run = train(tmp_path / "run", "+experiment=mae_resnet_fashion", f"backend={backend}")
    print(run.summary["metrics"]["eval_nomask/accuracy"])
    assert run.summary["metrics"]["eval_nomask/accuracy"] >= 0.88
