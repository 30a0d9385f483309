"""Layouts that can be read in two ways are read as they are meant, or get a warning by name."""

import json

import pytest

from pictures import pairs, plain, shades, tar, write
from twinstep import UsageError
from twinstep.data.images.captioned.dataset import Captioned
from twinstep.data.images.folder import ImageFolder
from twinstep.data.released import format_1_rules


def opened(kind, root, **settings):
    return kind(root=str(root), image_size=4, **settings).open()


def filled(root, folders):
    return write(root, {f"{name}/0.png": plain(n) for n, name in enumerate(folders.split())})


def examples(root, names):
    """Writes shards and tables of one example each, whose shade is its place among `names`."""
    for n, name in enumerate(names.split()):
        if name.endswith(".tar"):
            write(root, {name: tar({"0.png": plain(n), "0.txt": "a"})})
        else:
            write(root, {name: f"image,text\n{n}.png,a"})
            write((root / name).parent, {f"{n}.png": plain(n)})
    return root


@pytest.mark.parametrize(
    "folders",
    [
        "bus car test train",
        "bus car dev train",
        "invoice letter test_manual training_manual",
        "train_1 train_2 train_3",
        "testA testB trainA trainB",
        "bus/sub car/sub train/sub",
        "bus/sub dev/sub",
    ],
)
def test_classes_with_the_names_of_splits_stay_classes(folders, root, capsys):
    names = [name.partition("/")[0] for name in folders.split()]
    assert opened(ImageFolder, filled(root, folders)).facts["class_names"] == names
    if "_1" not in folders:
        assert "may name splits" in capsys.readouterr().err
    assert len(opened(ImageFolder, root, classes=tuple(names)).train) == len(names)


def test_listed_classes_outrank_the_names_of_splits(root, tmp_path, capsys):
    data = opened(ImageFolder, filled(root, "train val"), classes=("val", "train"))
    assert (shades(data.train), capsys.readouterr().err) == ([0, 1], "")
    nested = filled(tmp_path / "nested", "train/bus train/train")
    assert opened(ImageFolder, nested, classes=("bus", "train")).train.split.labels.tolist() == [
        0,
        1,
    ]


@pytest.mark.parametrize(
    ("folders", "train", "val"),
    [
        ("train val trainval", [0], [1]),
        ("train val extra", [0], [1]),
        ("train/a train/b val1/a val2/a", [0, 1], None),
        ("train_aug/a train_aug/b test/a", [0, 1], None),
        ("asl_alphabet_train/a asl_alphabet_train/b asl_test/a", [0, 1], None),
        ("train test_unlabeled", [0], None),
        ("x/ds/train/a x/ds/train/b x/ds/val/a", [0, 1], [2]),
    ],
)
def test_splits_with_uneven_names_are_splits(folders, train, val, root):
    data = opened(ImageFolder, filled(root, folders))
    assert (shades(data.train), data.val and shades(data.val)) == (train, val)


@pytest.mark.parametrize("row", ["{1}/{0}.png,a,", "images/{1}/{0}.png,a,", "{0}.png,a,{1}"])
def test_a_table_names_the_splits_of_its_rows(row, root, capsys):
    rows = [row.format(*each) for each in enumerate(("val", "train", "test", "train"))]
    write(root, {each.partition(",")[0]: plain(n) for n, each in enumerate(rows)})
    data = opened(Captioned, write(root, {"metadata.csv": "\n".join(["file,text,split", *rows])}))
    found = [shades(each) for each in (data.train, data.val, data.further["test"]())]
    assert found == [[1, 3], [0], [2]]
    with format_1_rules():
        assert len(opened(Captioned, root).train) == 3
    assert len(opened(Captioned, root, val_fraction=0).train) == 4
    assert capsys.readouterr().err.count("test, train, val, which are not kept apart") == 2


def test_splits_of_sibling_files_are_found_or_named(root, tmp_path, capsys):
    for place, folders in ((root, "data/train data/val"), (tmp_path / "b", "cat/train dog/test")):
        write(filled(place, folders), {f"{name}/0.txt": "a" for name in folders.split()})
    assert shades(opened(Captioned, write(root, {"docs/a.md": "a"})).val) == [1]
    opened(Captioned, tmp_path / "b")
    assert "test, train, which are not kept apart" in capsys.readouterr().err


def test_two_years_of_coco_are_refused(root):
    write(root, {f"annotations/captions_train{year}.json": json.dumps({}) for year in (2014, 2017)})
    with pytest.raises(UsageError, match=r"several years.*captions_train2014"):
        opened(Captioned, root)


@pytest.mark.parametrize(
    ("names", "train", "val", "warning"),
    [
        ("test.csv val.csv", [0, 1], None, "training files include test.csv, val.csv"),
        ("blood_test.csv boats.csv cars.csv", [0, 1, 2], None, "include blood_test.csv"),
        ("0.tar laion_val.tar", [0], [1], ""),
        ("train.csv val.csv trainval.csv", [0], [1], "test: trainval.csv"),
        ("0.tar val/0.tar", [0], [1], ""),
        ("train.csv val/metadata.csv", [0], [1], ""),
        ("train/0.tar train/more/0.tar", [0], None, "can name: train/more/0.tar"),
        ("metadata.csv sub/metadata.csv", [0], None, "can name: sub/metadata.csv"),
        ("0.tar m.csv", [0], None, "can name: m.csv"),
    ],
)
def test_shards_and_tables_are_used_or_named(names, train, val, warning, root, capsys):
    data = opened(Captioned, examples(root, names), **({} if val else {"val_fraction": 0}))
    assert (shades(data.train), data.val and shades(data.val)) == (train, val)
    said = capsys.readouterr().err
    assert warning in said if warning else not said


def test_deeper_shards_get_a_pattern(root):
    with pytest.raises(UsageError, match=r"train/\*/\*\.tar"):
        opened(Captioned, examples(root, "train/a/0.tar"))


def test_what_a_shard_loses_is_counted(root, capsys):
    first = tar({"0.png": plain(0), "0.txt": "a", "0.1.txt": "b", "1.heic": b"x", "1.json": "{}"})
    again = tar({"0.png": plain(1), "0.txt": "c"})
    unended = first[: -(-len(first.rstrip(b"\0")) // 512) * 512]
    opened(Captioned, write(root, {"a.tar": unended + again, "b.tar": again + again}))
    said = capsys.readouterr().err
    assert "1 sample(s) without a picture that can be read: 1.heic in a.tar" in said
    assert "1 further caption(s) of a sample: 0.1.txt" in said
    assert "2 member(s) that a later one of the same name replaces" in said
    assert "after its end mark, as `cat` of tars leaves: b.tar" in said


@pytest.mark.parametrize("in_shard", [False, True])
def test_short_captions_share_one_guess_at_their_encoding(in_shard, root, capsys):
    texts = ["un été à Paris", "a café", "crème brûlée", "la façade du château", "猫"]
    files = {f"{n}.png": plain(n) for n in range(5)}
    files |= {f"{n}.txt": t.encode("cp1252" if n < 4 else "utf-8") for n, t in enumerate(texts)}
    data = opened(
        Captioned, write(root, {"a.tar": tar(files)} if in_shard else files), val_fraction=0
    )
    assert pairs(data.train) == list(enumerate(texts))
    assert "such as 0.txt" in capsys.readouterr().err
