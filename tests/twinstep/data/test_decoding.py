"""Any ordinary picture becomes the pixels that a viewer would show."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from pictures import encoded, noise, plain, read_all, write
from twinstep import UsageError
from twinstep.data.images.decoding import Damaged, decode
from twinstep.data.images.folder import ImageFolder
from twinstep.images import find_images, read_for_prediction

ORANGE, GREY, WHITE = (250, 120, 10), (100, 100, 100), (255, 255, 255)


def filled(mode, colour):
    return Image.new(mode, (8, 8), colour)


def palette():
    return filled("RGB", ORANGE).quantize(2)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        pytest.param(encoded(filled("L", 100)), GREY, id="grey"),
        pytest.param(encoded(filled("1", 1)), WHITE, id="one bit"),
        pytest.param(encoded(palette()), ORANGE, id="palette"),
        pytest.param(encoded(palette(), transparency=0), WHITE, id="clear palette"),
        pytest.param(encoded(palette(), "GIF"), ORANGE, id="GIF"),
        pytest.param(encoded(filled("RGBA", (*ORANGE, 255))), ORANGE, id="RGBA"),
        pytest.param(encoded(filled("RGBA", (0, 0, 0, 155))), GREY, id="translucent"),
        pytest.param(encoded(filled("LA", (9, 0))), WHITE, id="clear grey"),
        pytest.param(encoded(filled("CMYK", (5, 135, 245, 0)), "JPEG"), ORANGE, id="CMYK"),
        pytest.param(encoded(filled("I;16", 25700)), GREY, id="16-bit PNG"),
        pytest.param(encoded(filled("I;16B", 25700), "TIFF"), GREY, id="16-bit TIFF"),
        pytest.param(encoded(filled("I;16", 25700), "PPM"), GREY, id="16-bit PGM"),
        pytest.param(encoded(filled("F", 100 / 255), "TIFF"), GREY, id="float TIFF"),
        pytest.param(encoded(filled("RGB", ORANGE), "WEBP", lossless=True), ORANGE, id="WebP"),
    ],
)
def test_every_mode_keeps_its_colour(content, expected):
    np.testing.assert_allclose(decode(content, 3), np.full((8, 8, 3), expected), atol=2)
    assert abs(decode(content, 1).getpixel((0, 0)) - np.dot(expected, (0.299, 0.587, 0.114))) <= 2


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation_is_undone_once(kind, orientation, turns):
    upright = np.zeros((32, 16, 3), np.uint8)
    upright[:16] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encoded(np.rot90(upright, turns), kind, exif=exif)
    np.testing.assert_allclose(decode(content, 3), upright, atol=20)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_garbled_exif_data_is_no_damage():
    assert decode(encoded(plain(9), exif=b"Exif\0\0nonsense"), 3).getpixel((0, 0)) == (9, 9, 9)


def png_claiming(side):
    content = encoded(plain(0))
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize("side", [9000, 100_000])
def test_a_huge_picture_is_refused_before_it_is_decoded(side, monkeypatch):
    content, loaded = png_claiming(side), []
    monkeypatch.setattr(ImageFile.ImageFile, "load", loaded.append)
    with pytest.raises(Damaged, match=r"dataset\.max_pixels=80000000"):
        decode(content, 3)
    assert not loaded


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "is empty"),
        (b"<html>404</html>", "known format"),
        (encoded(plain(0), "EPS"), "known format"),
        (encoded(noise(0, 99, 99), "JPEG")[:-900], "truncated"),
        (encoded(noise(0))[:-900], "truncated"),
    ],
    ids=["empty", "HTML", "PostScript", "half a JPEG", "half a PNG"],
)
def test_damage_is_named_in_prediction(content, reason, root):
    write(root, {"bad.jpg": content})
    with pytest.raises(UsageError, match=rf"bad\.jpg .*{reason}"):
        read_for_prediction([root / "bad.jpg"], {"image_size": [4, 4], "channels": 3})


@pytest.mark.parametrize("resize", ["box_bicubic", "bicubic", "lanczos"])
def test_prediction_repeats_the_evaluation_transform(resize, root):
    write(root, {"train/a/0.png": plain(0), **{f"val/a/{n}.png": noise(n, 50, 41) for n in (0, 1)}})
    data = ImageFolder(root=str(root), image_size=(8, 6), channels=1, resize=resize).open()
    found = read_for_prediction(find_images([str(root / "val")]), data.facts)
    assert found.shape == (2, 8, 6, 1)
    np.testing.assert_array_equal(found, read_all(data.val)["image"])


def test_inputs_are_files_or_folders(root):
    write(root, dict.fromkeys(["b/2.JPG", "b/1/0.png", "b/.x.png", "b/n.txt", "a", "c/n.txt"], b""))
    found = find_images([str(root / "b"), str(root / "a")])
    assert found == [root / "b/1/0.png", root / "b/2.JPG", root / "a"]
    for name, reason in (("c", "holds no pictures"), ("d", "does not exist")):
        with pytest.raises(UsageError, match=f"/{name} {reason}"):
            find_images([str(root / name)])
