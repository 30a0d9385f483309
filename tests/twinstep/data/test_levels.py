"""Pictures of more than 8 bits keep their content, on one scale for the whole dataset."""

import json
import struct
import zlib

import numpy as np
import pytest

from pictures import encoded, read_all, shades, write
from twinstep.contracts.settings import SettingError
from twinstep.data.classes import with_trained_classes
from twinstep.data.images.arrays import NumpyImages
from twinstep.data.images.folder import ImageFolder
from twinstep.data.released import format_1_rules
from twinstep.images import find_images, read_for_prediction

SHADES = [0, 51, 102, 255]
KINDS = [
    ("u2", 0, 255),
    ("u2", 0, 4095),
    ("u2", 0, 65535),
    ("i4", 0, 1023),
    ("i4", -1000, 3080),
    ("f4", 0, 1),
    ("f4", 0, 255),
    ("f4", -1, 1),
    ("f4", 0, 0.001),
]


def pictures(kind, low, high, wanted=SHADES):
    values = low + np.array(wanted) / 255 * (high - low)
    values = values if kind == "f4" else values.round()
    return np.broadcast_to(values[:, None, None], (len(wanted), 4, 4)).astype(kind)


def folder(root, arrays, **settings):
    write(root, {f"{n}.tif": encoded(each, "TIFF") for n, each in enumerate(arrays)})
    return ImageFolder(root=str(root), image_size=4, **{"val_fraction": 0} | settings).open()


def array(root, arrays, **settings):
    root.mkdir(exist_ok=True)
    np.save(root / "x.npy", arrays)
    return NumpyImages(root=str(root), val_fraction=0, **settings).open()


@pytest.mark.parametrize("make", [folder, array])
@pytest.mark.parametrize(("kind", "low", "high"), KINDS)
def test_dim_pictures_stay_dimmer_than_bright_ones(kind, low, high, make, root, capsys):
    data = make(root, pictures(kind, low, high))
    assert shades(data.train) == SHADES
    assert read_all(data.train, "train")["image"][:, 0, 0, 0].tolist() == SHADES
    assert not capsys.readouterr().err


def test_a_colour_png_of_16_bits_keeps_its_low_bytes(root):
    def chunk(name, content):
        checksum = struct.pack(">I", zlib.crc32(name + content))
        return struct.pack(">I", len(content)) + name + content + checksum

    rows = (b"\0" + struct.pack(">3H", 4095, 819, 161) * 4) * 4
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 4, 4, 16, 2, 0, 0, 0))
    png = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    data = ImageFolder(root=str(write(root, {"a.png": png})), image_size=4).open()
    assert read_all(data.train)["image"][0, 0, 0].tolist() == [255, 51, 10]


def test_prediction_and_evaluation_repeat_the_scale_of_training(root, tmp_path):
    facts = json.loads(json.dumps(folder(root, pictures("u2", 0, 4095)).facts))
    dim = pictures("u2", 0, 4095, [10, 10])
    other = folder(tmp_path / "dim", dim, val_fraction=0.5)
    assert shades(other.val) == [161]
    assert shades(with_trained_classes(other, facts).val) == [10]
    assert read_for_prediction(find_images([str(tmp_path / "dim")]), facts).max() == 10


def test_a_given_range_holds_and_clipping_is_named(root, capsys):
    data = folder(root, pictures("i4", 0, 2550), pixel_range=(510, 1530))
    assert shades(data.train) == [0, 0, 128, 255]
    assert "outside the dataset.pixel_range of 510 to 1530" in capsys.readouterr().err
    assert data.fingerprint != folder(root, []).fingerprint
    with pytest.raises(SettingError, match="lower value first"):
        folder(root, [], pixel_range=(1, 1))


def test_pictures_that_come_out_black_are_named(root, capsys):
    ramp = np.arange(4096, dtype=np.uint16).reshape(64, 64)
    with format_1_rules():
        old = folder(root, [ramp])
    assert read_all(old.train)["image"].max() < 16
    assert "nearly black" in capsys.readouterr().err
    read_for_prediction([root / "0.tif"], old.facts)
    assert "nearly black: " in capsys.readouterr().err
    ramp[0, :2] = 65535, 60000
    folder(root, [ramp])
    assert "dataset.pixel_range=[BLACK,WHITE]" in capsys.readouterr().err


@pytest.mark.parametrize("make", [folder, array])
@pytest.mark.parametrize(("kind", "white", "far"), [("f4", 1, -9999), ("u2", 4095, 65535)])
def test_a_no_data_value_or_a_hot_pixel_does_not_set_the_scale(
    kind, white, far, make, root, capsys
):
    ramp = np.linspace(0, white, 16).reshape(4, 4).astype(kind)
    spoilt = ramp.copy()
    spoilt[1, 1] = far
    data = make(root, np.stack([ramp, spoilt, np.full_like(ramp, far)]))
    assert read_all(data.train)["image"][0, ..., 0].ravel().tolist() == list(range(0, 256, 17))
    assert f"far from all others, such as {far}" in capsys.readouterr().err


def test_pictures_that_come_out_in_few_shades_are_named(root, capsys):
    folder(root, [np.linspace(32768, 33068, 16).reshape(4, 4).astype("u2")])
    assert "spans only 32768 to 33068" in capsys.readouterr().err
