"""Datasets of the `datasets` library. All are local, so no test reaches the hub."""

import os
import pickle
import shutil
import subprocess
import sys

import pytest

from commands import CHECKOUT
from pictures import configured, encoded, pairs, plain, read_all, shades, write
from twinstep import UsageError
from twinstep.data.images.huggingface import HuggingFace


@pytest.fixture
def datasets(monkeypatch, cache):
    library = pytest.importorskip("datasets")
    monkeypatch.setattr(library.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(library.config, "HF_DATASETS_CACHE", cache)
    return library


@pytest.fixture
def saved(datasets, root):
    def split(shades, labels, names):
        columns = {"photo": [{"bytes": encoded(plain(n)), "path": None} for n in shades]}
        columns |= {"label": labels, "words": [f"shade {n}" for n in shades]}
        features = {"photo": datasets.Image(), "label": datasets.ClassLabel(names=names)}
        features["words"] = datasets.Value("string")
        return datasets.Dataset.from_dict(columns, datasets.Features(features))

    splits = {
        "train": split([1, 2, 3], [2, 0, 2], ["yak", "cat", "dog"]),
        "validation": split([4], [0], ["dog"]),
        "test": split([5], [-1], ["yak", "cat", "dog"]),
    }
    datasets.DatasetDict(splits).save_to_disk(root)
    return root


def test_a_saved_dataset_keeps_its_classes_when_it_moves(saved, tmp_path):
    data = configured("huggingface", f"root={saved}", "image_size=4", "caption_column=words").open()
    assert data.facts["class_names"] == ["yak", "cat", "dog"]
    assert [read_all(each)["label"].tolist() for each in (data.train, data.val)] == [[2, 0, 2], [2]]
    assert pairs(pickle.loads(pickle.dumps(data.train))) == [(n, f"shade {n}") for n in (1, 2, 3)]
    moved = str(shutil.move(saved, tmp_path / "moved"))
    again = HuggingFace(root=moved, image_size=4, caption_column="words").open()
    assert again.fingerprint == data.fingerprint


def test_a_single_split_is_divided(saved):
    data = HuggingFace(root=str(saved / "train"), image_size=4).open()
    assert (len(data.val), sorted(shades(data.train) + shades(data.val))) == (1, [1, 2, 3])


def test_by_name_with_captions_and_damage(datasets, root, cache):
    table = "file_name,text\na.png,one\nb.png,two\n"
    write(root / "train", {"a.png": plain(1), "b.png": b"junk", "metadata.csv": table})
    settings = {"name": str(root), "cache": str(cache), "image_size": 4, "val_fraction": 0}
    with pytest.raises(UsageError, match=r"Row 1 of split train .*b\.png"):
        read_all(HuggingFace(**settings).open().train)
    assert pairs(HuggingFace(**settings, skip_damaged=True).open().train) == [(1, "one"), (0, "")]


def test_by_name_from_an_archive(datasets, root, cache, tmp_path):
    loose = write(tmp_path / "loose", {"1.png": plain(1), "2.png": plain(2)})
    shutil.make_archive(root / "train", "zip", loose)
    data = HuggingFace(name=str(root), cache=str(cache), image_size=4, val_fraction=0).open()
    assert sorted(shades(data.train)) == [1, 2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"image_column": "foto"}, "no column foto, only: photo, label, words"),
        ({"image_column": "words"}, "not of the type datasets.Image"),
        ({"label_column": "kind"}, "no column kind"),
        ({"val_split": "valid"}, "Did you mean validation"),
        ({"val_split": "test"}, "split test .* no labels .* only -1"),
        ({"subset": "small"}, "subset has no effect"),
        ({"name": "owner/name"}, "but not both"),
    ],
)
def test_wrong_settings_are_named(settings, message, saved):
    with pytest.raises(UsageError, match=message):
        HuggingFace(root=str(saved), **settings).open()


def test_reading_imports_no_framework(saved):
    script = (
        "import sys; from pictures import *; from twinstep.data.images.huggingface import *;"
        f"read_all(HuggingFace(root={str(saved)!r}).open().train);"
        "print({'jax', 'torch'} & set(sys.modules))"
    )
    env = os.environ | {"PYTHONPATH": str(CHECKOUT / "tests/support"), "HF_HUB_OFFLINE": "1"}
    said = subprocess.check_output([sys.executable, "-P", "-c", script], env=env)
    assert said.splitlines()[-1] == b"set()"


def test_without_the_library_the_install_command_is_given(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UsageError, match=r"extra datasets.*pip install 'datasets>="):
        HuggingFace(name="owner/name").check()
