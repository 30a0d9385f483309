"""FID compares each held-out picture with a sample of its own caption."""

from types import SimpleNamespace

import numpy as np
import pytest

from twinstep import Draws, UsageError
from twinstep.data.captions import encode_captions
from twinstep_zoo.infinity import Infinity, fid
from twinstep_zoo.infinity.settings import Sampling


class FirstPixel:
    label = "_pixel"

    def __call__(self, pictures):
        return SimpleNamespace(features=pictures[:, 0, 0].astype(float))


def measured(weights, tmp_path):
    real = np.random.default_rng(0).integers(0, 200, (len(weights), 1, 1, 3), np.uint8)
    shifts = np.where(weights, 3, 50)[:, None, None, None]
    batch = {"real": real, "image": (real + shifts) / 127.5 - 1, "weight": np.array(weights)}
    evaluation = SimpleNamespace(
        outputs=lambda *_: [batch], world=SimpleNamespace(rank=0), gather=lambda each: [each]
    )
    return fid.Fid(features=str(tmp_path))(evaluation)


def test_a_shift_of_three_in_three_features_gives_27_without_the_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(fid, "_network", lambda _: FirstPixel())
    found = measured([1] * 9 + [0], tmp_path)
    assert found == {"fid_pixel": pytest.approx(27), "fid_pictures": 9}
    with pytest.raises(UsageError, match="two or more held-out pictures, and there are 1"):
        measured([1, 0], tmp_path)
    with pytest.raises(UsageError, match="absent does not exist"):
        fid.Fid(features=str(tmp_path / "absent"))


@pytest.mark.parametrize("negative", [None, "blurry"])
def test_each_row_asks_for_its_own_caption_in_its_own_shape(negative):
    model = Infinity(text_encoder="builtin", text_length=4, sampling=Sampling(negative=negative))
    captions = ["a red heart", "tulips"]
    batch = {"image": np.zeros((2, 32, 64, 3), np.uint8), "caption": encode_captions(captions, 16)}
    found = model.prepare(batch, Draws(0, "eval", 0, np.arange(2)), "sampled")
    assert found["text_length"].tolist() == [[3, 1 if negative else 3], [1, 1]]
    assert found["canvas"].shape == (2, 2, 4, 32)
    np.testing.assert_array_equal(found["text"][1, 0, :1], model.encoder.encode("tulips"))
    np.testing.assert_array_equal(
        found["text"][1, 1, :1], model.encoder.encode(negative or "tulips")
    )
