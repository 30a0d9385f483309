"""Caches of latents in the original's layout, with a `.pt` file for each picture."""

import argparse
import pickle
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch

from commands import train
from pictures import read_all
from twinstep import UsageError
from twinstep.images import ImageFolder
from twinstep_zoo.mae_resnet import MaeResNet
from twinstep_zoo.mae_resnet.encoding import Encoder
from twinstep_zoo.mae_resnet.latent_files import read_pair
from twinstep_zoo.mae_resnet.latent_folder import LatentFolder

PAIR = np.random.default_rng(0).normal(size=(2, 4, 4, 4)).astype(np.float32)


def save(path, pair=PAIR, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"moments": pair[0], "moments_flip": pair[1]}, path, **options)
    return path


@pytest.fixture
def cache(tmp_path):
    """A cache as the original writes it. Class b has the latents of class a plus one."""
    for split, count in {"train": 16, "val": 2}.items():
        for label, name in enumerate("ab"):
            for number in range(count):
                save(tmp_path / "cache" / split / name / f"{number}.pt", PAIR + label)
    return tmp_path / "cache"


def as_numpy_1_saves(path):
    with zipfile.ZipFile(save(path)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(b"numpy._core.", b"numpy.core."))
    assert b"numpy.core.multiarray" in path.read_bytes()
    return path


def test_arrays_and_tensors_are_read_however_they_were_saved(tmp_path):
    path, channels_first = tmp_path / "x.pt", PAIR.transpose(0, 3, 1, 2).copy()
    views = torch.tensor(channels_first).permute(0, 2, 3, 1)
    kinds = PAIR, PAIR.astype(">f8"), [np.asfortranarray(each) for each in PAIR], views
    for pair in (*kinds, channels_first.transpose(0, 2, 3, 1)):
        for protocol in (2, pickle.HIGHEST_PROTOCOL):
            found = read_pair(save(path, pair, pickle_protocol=protocol))
            np.testing.assert_array_equal(found, PAIR, strict=True)
    np.testing.assert_array_equal(read_pair(as_numpy_1_saves(path)), PAIR)
    for narrow in (views.half(), views.bfloat16()):
        np.testing.assert_array_equal(read_pair(save(path, narrow)), narrow.float().numpy())


def test_reading_imports_no_framework(cache):
    code = f"""
import sys, numpy, twinstep
from twinstep_zoo.mae_resnet.latent_folder import LatentFolder
rows = numpy.arange(2)
LatentFolder(root={str(cache)!r}).open().train.read(rows, twinstep.Draws(0, "train", 0, rows))
assert not {{"torch", "jax"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=cache)


def test_labels_follow_sorted_folders_and_only_training_mirrors(cache, capsys):
    shutil.rmtree(cache / "val/a")
    (cache / "train/a/0.pt.tmp.77").touch()
    data = LatentFolder(root=str(cache)).open()
    assert "0.pt.tmp.77" in capsys.readouterr().err
    assert data.facts["class_names"] == ["a", "b"] and data.facts["latent_shape"] == [4, 4, 4]
    assert read_all(data.val)["label"].tolist() == [1, 1]
    for stream, expected in {"train": {0, 1}, "eval": {0}}.items():
        batch = read_all(data.train, stream)
        pairs = zip(batch["latent"], batch["label"], strict=True)
        assert {
            (PAIR + y).astype(np.float32).tolist().index(x.tolist()) for x, y in pairs
        } == expected
    moved = shutil.copytree(cache, cache.with_name("moved"))
    assert LatentFolder(root=str(moved)).open().fingerprint == data.fingerprint
    save(cache / "train/a/3.pt", PAIR * 2)
    assert LatentFolder(root=str(cache)).open().fingerprint != data.fingerprint


DAMAGE = {
    "is damaged": lambda path: path.write_bytes(path.read_bytes()[:-99]),
    "shape (4, 2, 4)": lambda path: save(path, PAIR[:, :, :2]),
    "not finite": lambda path: save(path, PAIR * np.nan),
    "no array moments_flip": lambda path: torch.save({"moments": PAIR[0]}, path),
    "holds a argparse.Namespace": lambda path: save(path, [argparse.Namespace()] * 2),
    "not of floats": lambda path: save(path, PAIR.astype(object)),
}


@pytest.mark.parametrize("fault", DAMAGE)
def test_a_damaged_file_is_named_or_skipped(fault, cache):
    dataset = LatentFolder(root=str(cache))
    opened = dataset.open()
    DAMAGE[fault](path := cache / "train/a/0.pt")
    for attempt in (dataset.open, lambda: read_all(opened.train)):
        with pytest.raises(UsageError) as error:
            attempt()
        assert str(error.value).startswith(str(path)) and fault in str(error.value)
    weights = read_all(replace(dataset, skip_damaged=True).open().train)["weight"]
    assert weights.tolist() == [0] + [1] * 31


def test_the_model_must_fit_the_latents(cache):
    facts = LatentFolder(root=str(cache), image_size=32).open().facts
    model = MaeResNet(input="cached_latent")
    model.check(facts)
    assert not model.for_data(facts).fixed and model.for_prediction().for_data(facts).fixed
    with pytest.raises(UsageError, match=r"Add model\.input=cached_latent"):
        MaeResNet().check(facts)
    with pytest.raises(UsageError, match=r"gives \(32, 32, 4\)"):
        model.check({**facts, "image_size": [256, 256]})
    with pytest.raises(UsageError, match=r"made with model\.latent_scale=1"):
        model.check({**facts, "latent_scale": 1})


@pytest.fixture
def prepared(vae, pictures, tmp_path):
    """Prepares a copy of the pictures, by default into the `.pt` cache `out`."""
    shutil.copytree(pictures, tmp_path / "pictures")

    def call(skip_damaged=False, **settings):
        settings = {"write_latents": str(tmp_path / "out")} | settings
        model = MaeResNet(input="cached_latent", vae=str(vae[1]), **settings)
        options = {"image_size": 16, "augment": False, "skip_damaged": skip_damaged}
        return model.prepare_data(ImageFolder(root=str(tmp_path / "pictures"), **options).open())

    return call


def test_a_written_cache_has_the_samples_of_our_own_and_torch_reads_it(prepared, tmp_path):
    ours, written = prepared(write_latents=None, latent_cache=str(tmp_path / "own")), prepared()
    reopened = LatentFolder(root=str(tmp_path / "out")).open()
    for data in (written, reopened):
        for split, stream in (("train", "train"), ("val", "eval")):
            found, expected = (read_all(getattr(each, split), stream) for each in (data, ours))
            np.testing.assert_equal(found, expected)
    root = tmp_path / "pictures"
    names = {each.relative_to(root).with_suffix(".pt") for each in root.rglob("*.png")}
    assert {each.relative_to(tmp_path / "out") for each in tmp_path.glob("out/*/*/*")} == names
    first = torch.load(min(tmp_path.glob("out/val/*/*")), weights_only=True)
    assert list(first) == ["moments", "moments_flip"] and first["moments"].dtype == torch.float32
    np.testing.assert_array_equal(first["moments"], read_all(ours.val)["latent"][0])


def test_an_interrupted_cache_is_not_trained_on_and_is_continued(prepared, tmp_path, monkeypatch):
    encoded, rows = Encoder.encoded, []

    def interrupted(self, source, indices):
        rows.extend(indices)
        if len(rows) == 32:
            raise KeyboardInterrupt
        return encoded(self, source, indices)

    monkeypatch.setattr(Encoder, "encoded", interrupted)
    with pytest.raises(KeyboardInterrupt):
        prepared()
    with pytest.raises(UsageError, match="is unfinished"):
        LatentFolder(root=str(tmp_path / "out")).open()
    with pytest.raises(UsageError, match="was begun with other"):
        prepared(latent_scale=1.0)
    data = prepared()
    assert len(rows) == len(data.train) + len(data.val) + 16
    assert len(LatentFolder(root=str(tmp_path / "out")).open().train) == len(data.train)


def test_writing_refuses_a_used_folder_and_colliding_stems(prepared, cache, tmp_path):
    with pytest.raises(UsageError, match="is not empty"):
        prepared(write_latents=str(cache))
    picture = min(tmp_path.glob("pictures/val/b/*"))
    shutil.copy(picture, picture.with_suffix(".jpg"))
    with pytest.raises(UsageError, match=f"{picture.stem}.jpg and .*{picture.name} would share"):
        prepared()
    assert not (tmp_path / "out").exists()


def test_a_damaged_picture_gets_no_file(prepared, tmp_path):
    (tmp_path / "pictures/train/b/bad.png").write_text("no picture")
    with pytest.raises(UsageError, match=r"bad\.png"):
        prepared()
    assert read_all(prepared(skip_damaged=True).train)["damaged"].sum() == 1
    assert not (tmp_path / "out/train/b/bad.pt").exists()


@pytest.mark.system
def test_both_backends_train_from_a_cache_with_no_vae(cache, twinstep, tmp_path):
    data = "dataset=latent_folder", f"dataset.root={cache}", "dataset.image_size=32"
    model = "+experiment=mae_resnet", "model.input=cached_latent", "model.patch_size=1"
    short = "schedule.steps=10", "schedule.batch_size=8", "log.every=1"
    layouts = {"jax": ["dataset.workers=1"], "lightning": ["backend.devices=2"]}
    runs = [
        train(tmp_path / name, *model, *data, *short, f"backend={name}", *layout)
        for name, layout in layouts.items()
    ]
    assert "vae" not in runs[0].output
    np.testing.assert_allclose(runs[0].curve()[:2], runs[1].curve()[:2], rtol=1e-3)
    assert "recon_loss" in twinstep("eval", runs[1].path, "backend.devices=1")
