"""Ordinary folders just work, and what is wrong with one is named."""

import shutil
import unicodedata

import numpy as np
import pytest

from pictures import configured, encoded, noise_folder, plain, read_all, shades, write
from twinstep import UsageError
from twinstep.data.batches import EvalBatches, Share
from twinstep.data.images.folder import ImageFolder


def opened(root, **settings):
    return ImageFolder(root=str(root), image_size=4, **settings).open()


def labels(source):
    return read_all(source)["label"].tolist()


@pytest.mark.parametrize("val", ["val", "valid", "validation", "Validation"])
def test_a_folder_as_people_keep_it(val, root, tmp_path):
    elsewhere = write(tmp_path / "elsewhere", {"yaks/1.png": plain(40), "2.png": plain(50)})
    litter = ["train/.git/a.png", "train/café/._a.JPG", "train/__MACOSX/a.png", "train/café/n.txt"]
    files = {
        "train/café/a b.JPG": encoded(plain(10), "JPEG"),
        "train/café/deeper/b.jpeg": encoded(plain(20), "JPEG"),
        "train/big dog/really a PNG.jpg": plain(30),
        unicodedata.normalize("NFD", f"{val}/café/é.png"): plain(60),
        f"{val}/yak/1.png": plain(70),
    }
    write(root, files | dict.fromkeys(litter, b"litter"))
    (root / "train/yak").symlink_to(elsewhere / "yaks")
    (root / "train/big dog/z.png").symlink_to(elsewhere / "2.png")
    (root / "train/café/circle").symlink_to(root / "train")
    (root / "train/café/up").symlink_to(root)

    data = configured("image_folder", f"root={root}", "image_size=[4,6]").open()
    assert data.facts["class_names"] == ["big dog", "café", "yak"]
    assert (shades(data.train), labels(data.train)) == ([30, 50, 10, 20, 40], [0, 0, 1, 1, 2])
    assert (shades(data.val), labels(data.val)) == ([60, 70], [1, 2])
    image, label = (read_all(data.train, "train")[name] for name in ("image", "label"))
    assert (image.shape, image.dtype, label.dtype) == ((5, 4, 6, 3), np.uint8, np.int32)


def test_listed_classes_may_be_missing_from_training(root):
    write(root, {"train/a/1.png": plain(1), "train/c/1.png": plain(2), "val/b/1.png": plain(3)})
    data = opened(root, classes=("c", "b", "a"))
    assert (labels(data.train), labels(data.val), data.facts["num_classes"]) == ([2, 0], [1], 3)
    assert data.fingerprint != opened(root, classes=("c", "b", "a", "d")).fingerprint


def test_a_seeded_split_takes_its_share_of_each_class(root):
    counts = {"bus": 40, "car": 1, "train": 10}
    names = [f"{name}/{n}.png" for name, count in counts.items() for n in range(count)]
    write(root, {name: plain(n) for n, name in enumerate(names)})
    data = opened(root, val_fraction=0.2)
    assert np.bincount(labels(data.val)).tolist() == [8, 0, 2]
    assert sorted(shades(data.train) + shades(data.val)) == list(range(51))
    assert shades(opened(root, val_fraction=0.2).val) == shades(data.val)
    assert shades(opened(root, val_fraction=0.2, split_seed=1).val) != shades(data.val)
    assert opened(root, val_fraction=0).val is None


def test_a_test_folder_is_used_only_when_it_is_named(root):
    write(root, {f"train/a/{n}.png": plain(n) for n in range(10)} | {"test/a/1.png": plain(99)})
    assert len(opened(root).train) == 9
    assert shades(opened(root, val_root=str(root / "test")).val) == [99]


def test_pictures_without_class_folders_are_one_class(root):
    data = opened(write(root, {f"{n}.png": plain(n) for n in range(10)}))
    assert (data.facts["num_classes"], labels(data.train), len(data.val)) == (1, [0] * 9, 1)


def test_pictures_that_are_left_out_are_mentioned(root, capsys, tmp_path):
    write(root, {"a/1.png": plain(1), "a/2.HEIC": b"", "preview.png": plain(2)})
    (root / "b").symlink_to(tmp_path / "unmounted")
    assert shades(opened(root).train) == [1]
    warnings = capsys.readouterr().err
    assert all(each in warnings for each in ("1 .heic", "preview.png", "to nothing: b"))
    write(tmp_path / "unmounted", {"1.png": plain(3)})
    assert shades(opened(root).train) == [1, 3]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "données does not exist"),
        ([".hidden"], "données is an empty folder"),
        (["notes.txt"], "données holds no pictures"),
        (["a/1.png", "b/notes.txt"], "no pictures in .*données/b"),
        (["train/a/1.png", "val/.keep"], "val holds no pictures"),
        (["train/cat/1.png", "val/cta/1.png"], "val has the unknown class 'cta'. Did you mean cat"),
        (["val/a/1.png"], "no folder train"),
        (["train/a/1.png", "val/a/1.png", "valid/a/1.png"], "val, valid"),
        (["1.png", "2.png", "thumbnails/1.png"], "2 pictures of its own"),
        (["caf\udce9/1.png"], "not UTF-8"),
    ],
)
def test_a_wrong_layout_is_named(names, message, root):
    with pytest.raises(UsageError, match=message):
        opened(write(root, dict.fromkeys(names, plain(0))))


def test_a_split_setting_that_cannot_apply_is_refused(root):
    with pytest.raises(UsageError, match="val_fraction has no effect"):
        opened(noise_folder(root, 1, 1), val_fraction=0.3)


def test_damage_stops_with_its_path_unless_it_is_skipped_and_counted(root):
    write(root, {"a/0.png": plain(5), "a/1.png": b"junk", "a/3.png": plain(5, (9, 9))})
    (root / "a/2.png").symlink_to("nowhere")
    with pytest.raises(UsageError, match=rf"{root}/a/1\.png .*dataset\.skip_damaged=true"):
        read_all(opened(root, val_fraction=0).train)
    source = opened(root, val_fraction=0, skip_damaged=True, max_pixels=64).train
    batch = read_all(source, "train")
    assert batch["weight"].tolist() == [1, 0, 0, 0]
    assert batch["damaged"].tolist() == [False, True, True, True]
    assert not batch["image"][1:].any()
    padded = EvalBatches(source, lambda batch, draws: batch, Share(16), 0, 4)[0]
    assert (padded["damaged"].sum(), padded["weight"].sum()) == (3, 1)


def test_the_fingerprint_follows_the_content_and_not_the_place(root, tmp_path):
    seen = [opened(noise_folder(root, 2, 1)).fingerprint]
    moved = shutil.copytree(root, tmp_path / "moved", copy_function=shutil.copy)
    assert opened(moved).fingerprint == seen[0]
    for change in (
        lambda: write(root, {"train/cat/new.png": encoded(plain(1), "BMP")}),
        lambda: write(root, {"train/cat/new.png": encoded(plain(2), "BMP")}),
        lambda: (root / "train/cat/new.png").rename(root / "train/dog/new.png"),
        lambda: (root / "val/cat/0.png").unlink(),
    ):
        change()
        seen.append(opened(root).fingerprint)
    assert len(set(seen)) == len(seen)
