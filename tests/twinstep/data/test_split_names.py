import pytest

from twinstep.datasets import report_splits, split_named, splits_among, splits_among_classes

NAMES = {
    "train": "train TRAINING seg_train train2017 Train_images TrainSet trainset trainA x_train "
    "train-00000-of-00004-a09b74b3ef.parquet trainval train_val.csv wiki.train ptb.train.txt.gz "
    "train/the_test_of_time.txt data/train/part-0.parquet test_corpus.train.txt DIV2K_train_HR "
    "train_test_split/train.csv test_runs/seg_train.csv",
    "val": "val valid Validation dev eval val2014 wiki.valid.raw dev-clean ILSVRC2012_img_val "
    "c4-validation.00000-of-00008.json.gz valset",
    "test": "test testing seg_test t10k-images-idx3-ubyte test-dev2017 test_a.tar testImages test1",
    None: "contest latest.txt constraint trainer strain interval device validity attest/a.txt "
    "train_test_split train_and_test.csv 00001.tar",
}


@pytest.mark.parametrize("split", NAMES)
def test_the_names_that_people_give_to_splits(split):
    names = NAMES[split].split()
    assert {name: split_named(name) for name in names} == dict.fromkeys(names, split)


@pytest.mark.parametrize(
    "expected",
    [
        {"wiki.train.txt": "train", "wiki.valid.txt": "val", "extra.txt": None},
        {"emma.txt": "train", "the_test_of_time.txt": "train", "night_train.txt": "train"},
        {"a.txt": "train", "val.txt": "val"},
        {"train.csv": "train", "test.csv": "test", "sample_submission.csv": None},
        {"a_train.tar": "train", "b_val.tar": "val"},
        {"test.txt": "test"},
    ],
)
def test_a_word_counts_only_where_the_other_names_bear_it_out(expected):
    assert splits_among(expected) == expected


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        ("bus train boat", {}),
        ("bullet_train freight_train", {}),
        ("bullet_train test_tube", {}),
        ("train", {"train": "train"}),
        ("seg_pred seg_test seg_train", {"seg_test": "test", "seg_train": "train"}),
        ("annotations train2017 val2017", {"train2017": "train", "val2017": "val"}),
    ],
)
def test_classes_are_not_taken_for_splits(names, splits):
    assert splits_among_classes(names.split()) == splits


def test_the_files_of_each_split_are_printed(capsys):
    report_splits({"a.txt": "train"})
    assert capsys.readouterr() == ("", "")
    report_splits({"dev.txt": "val", "train.txt": "train", "notes.txt": None})
    out, err = capsys.readouterr()
    assert out == "train: train.txt\nval: dev.txt\n"
    assert "Skipped 1 file(s)" in err
    assert "notes.txt" in err
