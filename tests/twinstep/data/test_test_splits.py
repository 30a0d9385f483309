"""A dataset offers its test split, and says so when that stands in for validation."""

import numpy as np
import pytest
from PIL import Image

from twinstep.config.components import Component
from twinstep.contracts.draws import Draws
from twinstep.data.classes import with_trained_classes
from twinstep.data.images.arrays import NumpyImages
from twinstep.data.images.captioned.dataset import Captioned
from twinstep.data.images.folder import ImageFolder
from twinstep.data.images.huggingface import HuggingFace
from twinstep.data.plain import as_dataset
from twinstep.errors import UsageError
from twinstep.experiment.held_out import with_split

SHADES = {"train": [10, 20] * 5, "test": [110, 120, 120]}


def shades(source):
    rows = np.arange(len(source))
    batch = source.read(rows, Draws(0, "eval", 0, rows))
    return sorted(zip(batch["image"][:, 0, 0, 0].tolist(), batch["label"].tolist(), strict=True))


def picture(shade):
    return Image.new("L", (4, 4), shade)


def label(shade):
    return shade % 100 // 20


@pytest.mark.parametrize("kind", [ImageFolder, Captioned])
def test_a_test_folder_is_not_validation_unless_it_is_named_as_such(kind, tmp_path):
    for split, values in SHADES.items():
        for number, shade in enumerate(values):
            (folder := tmp_path / split / str(label(shade))).mkdir(parents=True, exist_ok=True)
            picture(shade).save(folder / f"{number}.png")
            (folder / f"{number}.txt").write_text("grey")
    data = kind(root=str(tmp_path), image_size=4).open()
    assert not data.val_is_test and all(shade < 100 for shade, _ in shades(data.val))
    assert [shade for shade, _ in shades(with_split(data, "test").val)] == SHADES["test"]
    assert (
        kind(root=str(tmp_path), image_size=4, val_root=str(tmp_path / "test")).open().val_is_test
    )


def arrays(folder, **settings):
    for split, values in SHADES.items():
        np.save(folder / f"x_{split}.npy", np.stack([np.array(picture(v)) for v in values]))
        np.save(folder / f"y_{split}.npy", [label(each) for each in values])
    return NumpyImages(root=str(folder), **settings)


def hub(folder, **settings):
    datasets = pytest.importorskip("datasets")
    tables = {
        split: datasets.Dataset.from_dict(
            {
                # The sizes differ, since copies of one picture would stay in one split.
                "image": [picture(v).resize((4 + n, 4)) for n, v in enumerate(values)],
                "label": list(map(label, values)),
            }
        )
        for split, values in SHADES.items()
    }
    datasets.DatasetDict(tables).save_to_disk(folder)
    return HuggingFace(root=str(folder), image_size=4, **settings)


@pytest.mark.parametrize("make", [arrays, hub])
def test_a_test_split_that_stands_in_for_validation_is_marked(make, tmp_path):
    tests = [(110, 0), (120, 1), (120, 1)]
    data = make(tmp_path).open()
    assert data.val_is_test and shades(data.val) == tests
    data = make(tmp_path, test_as_val=False).open()
    assert not data.val_is_test and shades(data.val) == [(10, 0), (20, 1)]
    assert shades(with_split(data, "test").val) == tests


class TwoWay:
    splits = ("train", "val", "test", "hard")

    def __init__(self, split):
        self.first = {"train": 0, "hard": 200}.get(split, 100)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return {"x": self.first + index}


def test_a_test_split_that_repeats_validation_is_named(capsys):
    data = as_dataset(Component(target=f"{__name__}.TwoWay")).open()
    assert with_split(data, "hard").val.items[0] == {"x": 200} and not capsys.readouterr().err
    with_split(data, "test")
    assert "repeats the validation examples" in capsys.readouterr().err


class Named(list):
    classes = ("dog", "cat")


def only_test():
    return {"train": Named([0, 1]), "test": Named([1])}


def test_a_factory_without_val_has_no_validation_and_keeps_its_labels():
    data = as_dataset(Component(target=f"{__name__}.only_test")).open()
    assert data.val is None
    with pytest.raises(UsageError, match="numbers its classes as dog, cat"):
        with_trained_classes(with_split(data, "test"), {"class_names": ["cat", "dog"]})
