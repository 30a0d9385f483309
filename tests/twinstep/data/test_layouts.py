"""Usual layouts are read as they are meant, and whatever is left out is counted."""

import json
from dataclasses import replace

import numpy as np
import pytest

from pictures import encoded, pairs, plain, read_all, shades, write
from twinstep import UsageError
from twinstep.config.composer import Composer
from twinstep.data.images.arrays import NumpyImages
from twinstep.data.images.captioned.dataset import Captioned
from twinstep.data.images.folder import ImageFolder
from twinstep.data.images.huggingface import HuggingFace
from twinstep.data.released import format_1_rules
from twinstep.experiment.stages import Experiment
from twinstep.images import find_images
from twinstep_zoo.infinity.records import Records
from twinstep_zoo.mae_resnet.definition import MaeResNet


def opened(kind, root, **settings):
    return kind(root=str(root), image_size=4, **settings).open()


def classes_in(root, *folders):
    names = [f"{folder}/{kind}/0.png" for folder in folders for kind in ("sea", "wood")]
    return write(root, {name: plain(n) for n, name in enumerate(names)})


@pytest.mark.parametrize(
    "folders",
    [
        "seg_train seg_val seg_test",
        "seg_train/seg_train seg_val/seg_val seg_test/seg_test",
        "Train_images Validation_images Test_images",
        "train2017 val2017 test2017",
        "unpacked/training unpacked/dev unpacked/testing",
    ],
)
def test_folders_of_splits_are_not_classes(folders, root, capsys):
    data = opened(ImageFolder, classes_in(root, *folders.split()))
    assert data.facts["class_names"] == ["sea", "wood"]
    found = [shades(each) for each in (data.train, data.val, data.further["test"]())]
    assert found == [[0, 1], [2, 3], [4, 5]]
    assert "train: {}\nval: {}\ntest: {}\n".format(*folders.split()) in capsys.readouterr().out


@pytest.mark.parametrize("names", ["bus train", "invalid valid", "bullet_train test_tube"])
def test_classes_are_not_splits(names, root):
    data = opened(ImageFolder, write(root, {f"{name}/0.png": plain(0) for name in names.split()}))
    assert data.facts["class_names"] == names.split()


def test_a_run_of_format_1_keeps_splits_as_classes(root, capsys):
    with format_1_rules():
        data = opened(ImageFolder, classes_in(root, "seg_train", "seg_test"))
    assert data.facts["class_names"] == ["seg_test", "seg_train"]
    assert "keeps its own split" in capsys.readouterr().err


def test_splits_inside_classes_are_named(root, capsys):
    write(root, {f"{c}/{s}/0.png": plain(0) for c in "ab" for s in ("train", "test")})
    opened(ImageFolder, root)
    assert "folders such as test, train, which are not kept apart" in capsys.readouterr().err


def test_what_is_skipped_is_counted_at_every_start(root, capsys):
    classes_in(root, "seg_train", "seg_test", "seg_pred")
    write(root, dict.fromkeys(["seg_train/sea/a.xml", "seg_train/sea/b", "cover.png"], b"x"))
    for _ in range(2):
        opened(ImageFolder, root)
        said = capsys.readouterr().err
        assert "outside train, val and test: seg_pred" in said
        assert "skipped 2 file(s) without a picture's suffix: sea/a.xml, sea/b" in said
        assert "skipped 1 picture(s) outside the folders" in said
    assert len(find_images([str(root / "seg_train")])) == 2
    assert "skipped 2 file(s)" in capsys.readouterr().err


def test_captions_without_pictures_and_pictures_without_rows_are_counted(root, capsys):
    opened(Captioned, write(root, {"a.png": plain(1), "a.txt": "a", "lost.txt": "b"}))
    assert "1 caption file(s) that no picture uses: lost.txt" in capsys.readouterr().err
    tables = {
        f"{split}.csv": f"image,text\n{n}.png,x" for split, n in (("train", "a"), ("dev", "b"))
    }
    write(root, tables | {"b.png": plain(2), "c.png": plain(3), "classes.csv": "name\nx"})
    data = opened(Captioned, root)
    assert (shades(data.train), shades(data.val)) == ([1], [2])
    said = capsys.readouterr().err
    assert "skipped 1 picture(s) that no training or held-out row names" in said
    assert "outside train, val and test: classes.csv" in said
    assert shades(opened(Captioned, root / "[td]*.csv").val) == [2]


def coco(pictures, captions):
    images = [{"id": n, "file_name": f"{n}.png", "width": 8} for n in pictures]
    notes = [
        {"id": 90 + at, "image_id": n, "caption": text} for at, (n, text) in enumerate(captions)
    ]
    return json.dumps({"info": {}, "images": images, "annotations": notes}, indent=1)


def test_coco_as_it_is_published(root, capsys):
    files = {
        "annotations/captions_train2017.json": coco(
            [1, 2, 4], [(2, "b"), (1, "a"), (2, "c"), (7, "x")]
        ),
        "annotations/captions_val2017.json": coco([3], [("3", "d")]),
        "annotations/instances_val2017.json": coco([3], [(3, [0])]).replace("caption", "bbox"),
    }
    write(
        root, files | {f"{'val' if n == 3 else 'train'}2017/{n}.png": plain(n) for n in (1, 2, 3)}
    )
    data = opened(Captioned, root)
    assert (pairs(data.train), pairs(data.val)) == ([(2, "b"), (1, "a"), (2, "c")], [(3, "d")])
    said = capsys.readouterr().err
    assert "1 caption(s) whose image_id is not among the images: 7" in said
    assert "1 picture(s) without a caption: 4.png" in said
    with pytest.raises(UsageError, match="COCO's objects, and no captions"):
        opened(Captioned, root / "annotations/instances_val2017.json")


def test_spaces_at_the_ends_of_lines_are_dropped_except_in_format_1(root):
    write(root, {"a.png": plain(1), "a.txt": "one \ntwo "})
    assert pairs(opened(Captioned, root).train) == [(1, "one\ntwo")]
    with format_1_rules():
        old = opened(Captioned, root)
    assert pairs(old.train) == [(1, "one \ntwo")]


@pytest.mark.parametrize("name", ["c.json", "c.jsonl"])
@pytest.mark.parametrize("form", ["[{0},\n{0}]", "{0}\n\n{0}\n"])
def test_a_json_file_is_a_list_or_lines(form, name, root):
    write(root, {"a.png": plain(1), name: form.format('{"image": "a.png", "text": "é"}')})
    assert pairs(opened(Captioned, root / name).train) == [(1, "é")] * 2


@pytest.mark.parametrize("form", ["{}.jsonl", "{}/1.000_1.jsonl"])
def test_records_have_named_splits_and_an_encoding(form, root):
    for n, split in enumerate(("train", "dev", "test")):
        record = {"image_path": f"{n}.png", "long_caption": "кот", "h_div_w": 1}
        text = json.dumps(record, ensure_ascii=False).encode("koi8-r")
        write(root, {f"{n}.png": plain(n), form.format(split): text})
    data = opened(Records, root, images=str(root), encoding="koi8-r", short_chance=0)
    found = [pairs(each) for each in (data.train, data.val, data.further["test"]())]
    assert found == [[(n, "кот")] for n in range(3)]


@pytest.fixture
def datasets(monkeypatch, cache):
    library = pytest.importorskip("datasets")
    monkeypatch.setattr(library.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(library.config, "HF_DATASETS_CACHE", cache)
    return library


def test_hidden_labels_on_the_hub(datasets, root, capsys):
    def split(labels):
        cells = [{"bytes": encoded(plain(n)), "path": None} for n in range(len(labels))]
        kinds = datasets.Features(
            image=datasets.Image(), label=datasets.ClassLabel(names=["a", "b"])
        )
        return datasets.Dataset.from_dict({"image": cells, "label": labels}, kinds)

    splits = {"train": [0, 1, -1, 0, None, 1], "test": [-1] * 3, "extra": [0]}
    datasets.DatasetDict({name: split(each) for name, each in splits.items()}).save_to_disk(root)
    data = opened(HuggingFace, root)
    assert sorted(shades(data.train) + shades(data.val)) == [0, 1, 3, 5]
    assert sorted(read_all(data.val)["label"]) == [0, 1] and not data.val_is_test
    said = capsys.readouterr().err
    assert "its 3 examples are not used" in said and "skipped 2 row(s)" in said
    assert "extra (1 examples)" in said
    with pytest.raises(UsageError, match="neither trained on nor scored"):
        data.further["test"]()


def test_what_the_library_drops_is_counted(datasets, root, capsys):
    rows = '{"file_name": "a.png", "text": ["one", "uno", "eins"]}\n'
    write(root, {"train/a.png": plain(1), "train/b.png": plain(2), "train/metadata.jsonl": rows})
    assert pairs(opened(HuggingFace, root).train) == [(1, "one")]
    said = capsys.readouterr().err
    assert "metadata lacks: train/b.png." in said and "skipped 2 caption(s)" in said


def test_splits_that_the_library_would_merge_are_kept_apart(datasets, root, capsys):
    data = opened(HuggingFace, classes_in(root, "Train", "Test"))
    assert (shades(data.train), shades(data.val), data.val_is_test) == ([0, 1], [2, 3], True)
    with format_1_rules():
        assert len(opened(HuggingFace, root, val_fraction=0).train) == 4
    assert "does not take Test, Train" in capsys.readouterr().err.replace(
        "Train, Test", "Test, Train"
    )


def test_hidden_labels_and_spare_arrays(tmp_path, capsys):
    x = np.zeros((10, 4, 4), np.uint8)
    arrays = {"xTrain": x, "yTrain": [0] * 10, "xTest": x[:3], "yTest": [-1] * 3, "ids": [1]}
    np.savez(tmp_path / "a.npz", **arrays)
    data = opened(NumpyImages, tmp_path / "a.npz")
    assert (len(data.train), len(data.val), data.val_is_test) == (9, 1, False)
    said = capsys.readouterr().err
    assert "their 3 images are skipped" in said and "belong to no split: ids" in said
    with pytest.raises(UsageError, match="hidden"):
        data.further["test"]()


def experiment(root, *words):
    given = ["+experiment=mae_resnet", "dataset=image_folder", f"dataset.root='{root}'"]
    return Experiment(Composer().config([*given, "dataset.image_size=16", *words]))


def test_a_flat_folder_is_evaluated_whole_and_without_the_metrics_of_labels(
    root, tmp_path, monkeypatch
):
    flat = write(tmp_path / "flat", {f"{n}.png": plain(n) for n in range(12)})
    other = f"{{_target_:twinstep.images.ImageFolder,root:'{flat}',image_size:16}}"
    run = experiment(classes_in(root, "train", "val"), f"+eval.sets.flat.dataset={other}")
    (found,) = run.eval_sets
    assert (len(found.data.val), found.data.val_lacks_labels) == (12, True)
    assert not run.data.val_lacks_labels
    assert experiment(root, f"dataset.val_root='{flat}'").data.val_lacks_labels
    monkeypatch.setattr(MaeResNet, "label_metrics", None)
    with pytest.raises(UsageError, match=r"no labels.* sea, wood.*twinstep predict"):
        experiment(root, f"dataset.val_root='{flat}'").data  # noqa: B018


def test_data_of_which_the_model_keeps_nothing_is_an_error(root, monkeypatch):
    monkeypatch.setattr(MaeResNet, "prepare_data", lambda _, data, backend: replace(data, train=[]))
    with pytest.raises(UsageError, match="no training examples"):
        experiment(classes_in(root, "train", "val")).data  # noqa: B018
