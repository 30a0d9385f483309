"""NumPy's files and IDX files."""

import gzip
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pictures import configured, read_all, write
from twinstep import UsageError
from twinstep.data.images import arrays
from twinstep.data.images.arrays import Idx, NumpyImages

IMAGES = np.random.default_rng(0).integers(0, 256, (10, 6, 5, 3), np.uint8)
GREY, LABELS = IMAGES[..., 0], np.arange(10, dtype=np.uint8) % 3


@pytest.fixture
def opened(tmp_path):
    def call(settings=None, **named):
        np.savez(tmp_path / "set.npz", **named)
        return NumpyImages(root=str(tmp_path / "set.npz"), **settings or {}).open()

    return call


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


@pytest.mark.parametrize(
    "stored",
    [
        IMAGES,
        IMAGES.transpose(0, 3, 1, 2),
        IMAGES.astype(np.int64),
        IMAGES / 255,
        IMAGES.astype(">u2") * 257,
        np.concatenate([IMAGES, np.full((10, 6, 5, 1), 255, np.uint8)], axis=3),
    ],
    ids=["bytes", "channels first", "int64", "floats", "16 bits", "RGBA"],
)
def test_layouts_and_types_give_the_same_pixels(stored, opened):
    data = opened(x_train=stored, y_train=LABELS[:, None], x_test=stored[:2], y_test=[4.0, 0.0])
    batch = read_all(data.train, "train")
    np.testing.assert_array_equal(batch["image"], IMAGES, strict=True)
    assert batch["label"].tolist() == LABELS.tolist()
    assert (data.facts["num_classes"], read_all(data.val)["label"].tolist()) == (5, [4, 0])


def test_val_is_preferred_to_test_and_names_are_classes(opened):
    splits = {"train": ["b", "a"], "val": ["b"], "test": ["a", "a"]}
    named = {f"{split}_labels": names for split, names in splits.items()}
    data = opened(**named, **{f"{split}_images": GREY[: len(n)] for split, n in splits.items()})
    assert (data.facts["class_names"], read_all(data.val)["label"].tolist()) == (["a", "b"], [1])


def test_arrays_can_be_named_resized_and_augmented(opened):
    settings = {"images": "arr_0", "labels": "arr_1", "image_size": 4, "augment": True}
    data = opened(settings | {"channels": 3}, arr_0=GREY, arr_1=LABELS)
    augmented, centred = (read_all(data.train, stream)["image"] for stream in ("train", "eval"))
    assert augmented.shape == centred.shape == (7, 4, 4, 3) and (augmented != centred).any()


def test_npy_files_are_mapped_and_pickled_by_path(tmp_path):
    np.save(tmp_path / "photos.npy", IMAGES.repeat(100, axis=0))
    data = configured("arrays", f"root={tmp_path}", "val_fraction=0").open()
    expected, pickled = read_all(data.train)["image"], pickle.dumps(data.train)
    assert len(pickled) < 2000
    np.testing.assert_array_equal(read_all(pickle.loads(pickled))["image"], expected)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.pkl"])
def test_pickles_are_never_loaded(name, tmp_path):
    trap, path = np.array([Trap(tmp_path / "sprung")]), tmp_path / name
    save = {".npy": np.save, ".npz": np.savez, ".pkl": lambda to, array: array.dump(to)}
    save[path.suffix](path, trap)
    with pytest.raises(UsageError, match="Pickles are never loaded"):
        NumpyImages(root=str(path)).open()
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ({"a": GREY, "b": LABELS}, r"dataset\.images=… Choose from: a, b"),
        ({"x": GREY, "images": GREY}, r"Choose dataset\.images="),
        ({"x": GREY.reshape(10, -1)}, r"shape \(10, 30\)"),
        ({"x": GREY[:0]}, r"shape \(0, 6, 5\)"),
        ({"x": np.where(GREY > 9, GREY / 255, np.nan)}, "floats from nan"),
        ({"x": GREY, "y": LABELS[:9]}, "each of 10 images"),
        ({"x": GREY, "y": LABELS - 1.0}, "unknown class -1.0 in row 0"),
        ({"x": GREY, "y": LABELS / 2}, "unknown class 0.5 in row 1"),
        ({"x": GREY, "y": LABELS, "x_val": GREY}, r"dataset\.val_labels="),
        ({"x": GREY[:1], "y": ["a"], "x_val": GREY[:1], "y_val": ["b"]}, "unknown class 'b'"),
    ],
)
def test_wrong_arrays_are_named(named, message, opened):
    with pytest.raises(UsageError, match=message):
        opened(**named)


def test_what_is_loaded_whole_has_a_limit(opened, monkeypatch):
    monkeypatch.setattr(arrays, "MAX_LOADED_BYTES", 100)
    with pytest.raises(UsageError, match="above the 100 that are loaded whole"):
        opened(x=GREY)


def test_idx_files_gzipped_or_not(root):
    files = {
        "train-images-idx3-ubyte.gz": gzip.compress(idx(GREY)),
        "train-labels-idx1-ubyte": idx(LABELS),
        "t10k-images.idx3-ubyte": idx(GREY[:2]),
        "t10k-labels-idx1-ubyte.gz": idx(LABELS[1:3]),
    }
    data = configured("idx", f"root={write(root, files)}").open()
    np.testing.assert_array_equal(read_all(data.train, "train")["image"], GREY[..., None])
    assert read_all(data.val)["label"].tolist() == [1, 2]


@pytest.mark.parametrize(
    "content",
    [b"", b"<html>", idx(GREY)[:-1], idx(GREY) + b"\0", gzip.compress(idx(GREY))[:-30]],
    ids=["empty", "HTML", "short", "long", "half gzipped"],
)
def test_a_broken_idx_file_is_named(content, root):
    with pytest.raises(UsageError, match="train-images is not a whole IDX file"):
        Idx(root=str(write(root, {"train-images": content}))).open()


def test_fashion_mnist():
    dataset = configured("fashion_mnist")
    if not Path(dataset.root).exists():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    data = dataset.open()
    batch = read_all(data.val)
    assert (len(data.train), batch["image"].shape) == (60_000, (10_000, 28, 28, 1))
    assert np.bincount(batch["label"]).tolist() == [1000] * 10
    assert data.facts["class_names"][batch["label"][0]] == "Ankle boot"


@given(st.tuples(st.integers(1, 6), st.integers(1, 9), st.integers(1, 9)), st.booleans())
def test_any_idx_file_is_read_back(tmp_path_factory, shape, zipped):
    images = np.random.default_rng(shape).integers(0, 256, shape, np.uint8)
    files = {"train-images-idx3-ubyte": (gzip.compress if zipped else bytes)(idx(images))}
    data = Idx(root=str(write(tmp_path_factory.mktemp("idx"), files)), val_fraction=0).open()
    np.testing.assert_array_equal(read_all(data.train)["image"][..., 0], images)
