"""Resizing, cropping and flipping, against what the papers' code does."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from pictures import configured, encoded, noise, noise_folder, plain, read_all
from twinstep import Draws, UsageError
from twinstep.data.images import simd
from twinstep.data.images.folder import ImageFolder
from twinstep.data.images.transforms import Augmentation, Preprocessing
from twinstep.data.released import format_1_rules

BOX, BICUBIC, LANCZOS = (Image.Resampling[name] for name in ("BOX", "BICUBIC", "LANCZOS"))
sides = st.integers(1, 300)


def drawn(count):
    return Augmentation.draw(Draws(0, "train", 0, np.arange(count)))


@pytest.mark.parametrize(
    ("resize", "steps"),
    [
        ("box_bicubic", [((59, 35), BOX), ((29, 17), BOX), ((27, 16), BICUBIC)]),
        ("bicubic", [((26, 16), BICUBIC)]),
        ("lanczos", [((26, 16), LANCZOS)]),
    ],
)
def test_centre_crops_follow_their_published_steps(resize, steps):
    image = expected = Image.fromarray(noise(0, 71, 119))
    for size, method in steps:
        expected = expected.resize(size, method)
    found = Preprocessing(height=16, width=16, channels=3, resize=resize).centre_crop(image)
    np.testing.assert_array_equal(found, np.asarray(expected)[:, 5:21])


@given(st.tuples(sides, sides), st.integers(1, 40), st.integers(1, 40))
def test_any_picture_fills_any_target(size, height, width):
    target = Preprocessing(height=height, width=width, channels=3)
    augmentation = Augmentation(area=(0.2, 1), aspect=(3 / 4, 4 / 3), flip=True)
    image = plain(200, size)
    crops = [target.centre_crop(image), *(augmentation.apply(image, target, d) for d in drawn(4))]
    assert all((target.pixels(crop) == 200).all() for crop in crops)


def test_a_sliver_is_not_enlarged_whole():
    target = Preprocessing(height=256, width=256, channels=3)
    assert target.centre_crop(plain(7, (1, 1_000_000))).getextrema() == ((7, 7),) * 3


def test_random_boxes_cover_their_ranges():
    augmentation = Augmentation(area=(0.2, 0.7), aspect=(3 / 4, 4 / 3), flip=False)
    boxes = np.array([augmentation.box((1000, 1000), 1, each) for each in drawn(3000)])
    width, height = (boxes[:, 2:] - boxes[:, :2]).T
    quantiles = [0, 0.5, 1]
    np.testing.assert_allclose(np.quantile(width * height / 1e6, quantiles), [0.2, 0.45, 0.7], 0.03)
    np.testing.assert_allclose(np.quantile(width / height, quantiles), [3 / 4, 1, 4 / 3], 0.02)
    assert (boxes.min(), boxes.max()) == (0, 1000)
    assert augmentation.box((1000, 30), 1, drawn(1)[0]) == (480, 0, 520, 30)


def test_about_half_are_mirrored(root):
    data = ImageFolder(root=str(noise_folder(root, 40)), image_size=8, crop_area=None).open()
    centred, seen = (read_all(data.train, stream)["image"] for stream in ("eval", "train"))
    mirrored = (seen == centred[:, :, ::-1]).all((1, 2, 3))
    np.testing.assert_array_equal(seen[~mirrored], centred[~mirrored])
    assert 25 < mirrored.sum() < 55


def test_a_crop_depends_on_the_seed_and_the_position_alone(root):
    source = ImageFolder(root=str(noise_folder(root)), image_size=8).open().train
    whole, some = read_all(source, "train")["image"], np.array([9, 2])
    part = source.read(some, Draws(0, "train", 0, some))["image"]
    np.testing.assert_array_equal(part, whole[some])
    assert (whole != read_all(source, "train", seed=1)["image"]).any((1, 2, 3)).all()


def test_without_augmentation_training_sees_centre_crops(root):
    on, off = (
        ImageFolder(root=str(noise_folder(root)), image_size=8, augment=augment).open()
        for augment in (True, False)
    )
    assert (on.facts["augmented"], off.facts["augmented"]) == (True, False)
    np.testing.assert_array_equal(
        read_all(off.train, "train")["image"], read_all(on.train, "eval")["image"]
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["crop_area=[0.9,0.2]"], r"dataset.crop_area=\[0.9, 0.2\]"),
        (["augment=false", "crop_area=[0.5,1]"], "dataset.crop_area has no effect"),
        (["crop_area=null", "crop_aspect=[1,1]"], "dataset.crop_aspect has no effect"),
        (["image_size=0"], "dataset.image_size=0 should be at least 1"),
        (["classes=[a,a]"], "names a class twice"),
    ],
)
def test_senseless_settings_are_refused(overrides, message):
    with pytest.raises(UsageError, match=message):
        configured("image_folder", "root=anywhere", *overrides)


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_reduced_jpeg_gives_nearly_the_same_crops_and_is_never_enlarged(orientation):
    picture, exif = Image.fromarray(noise(0, 6, 12)).resize((1200, 600), BICUBIC), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    content, target = (
        encoded(picture, "JPEG", exif=exif),
        Preprocessing(height=64, width=64, channels=3),
    )
    augmentation = Augmentation(area=(0.05, 1), aspect=(3 / 4, 4 / 3), flip=True, reduced_jpeg=True)
    whole, scales = target.decode(content), set()
    for each in drawn(30):
        reduced = augmentation.ahead_of(target, each).decode(content)
        left, top, right, bottom = augmentation.box(reduced.size, 1, each)
        assert min(right - left, bottom - top) >= 64
        found, expected = (
            np.float32(augmentation.apply(i, target, each)) for i in (reduced, whole)
        )
        # Boxes lie on whole pixels of either picture, and so up to one pixel of the crop apart.
        assert np.abs(found - expected).mean() < np.abs(np.diff(expected, axis=0)).mean() + 2
        scales.add(whole.width / reduced.width)
    assert scales == {2, 4, 8}


@pytest.mark.skipif(not simd.IS_AVAILABLE, reason="The library has no wheel for this machine.")
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("resize", ["bicubic", "lanczos"])
@given(width=sides, height=sides)
def test_vector_instructions_resize_to_within_two_levels(channels, resize, width, height):
    target = Preprocessing(height=40, width=56, channels=channels, resize=resize)
    picture = Image.fromarray(noise(0, height, width)).convert("L" if channels == 1 else "RGB")
    augmentation = Augmentation(area=(0.2, 1), aspect=(0.5, 2), flip=False, vectorised=True)
    found = augmentation.apply(picture, target, numbers := drawn(1)[0])
    crop = picture.crop(augmentation.box(picture.size, 56 / 40, numbers))
    kernel = Image.Resampling[resize.upper()]
    expected = crop.resize((56, crop.height), kernel).resize((56, 40), kernel)
    assert np.abs(np.int32(found) - np.int32(expected)).max() <= 2


def test_old_runs_and_whoever_asks_keep_pillows_own_pixels(root):
    def is_vectorised(**settings):
        return (
            ImageFolder(root=folder, image_size=8, **settings).open().train.augmentation.vectorised
        )

    folder = str(noise_folder(root))
    assert is_vectorised() and not is_vectorised(reduced_jpeg=False)
    with format_1_rules():
        assert not is_vectorised()
