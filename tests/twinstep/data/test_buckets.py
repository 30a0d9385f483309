from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pictures import configured, encoded, noise, tar, write
from twinstep import Draws, UsageError
from twinstep.data.batches import EvalBatches, Share, TrainBatches, steps_per_epoch
from twinstep.data.buckets import Buckets
from twinstep.data.captions import decode_captions
from twinstep.data.images.aspects import in_buckets, nearest_ratio
from twinstep.data.images.decoding import decode, upright_size

SIZES = {1.0: (8, 8), 0.5: (4, 8), 2.0: (8, 4)}
counts = st.lists(st.integers(0, 60), min_size=1, max_size=5).filter(lambda each: sum(each) >= 8)


@dataclass
class Sorted:
    buckets: Buckets

    @classmethod
    def of(cls, counts):
        of = np.repeat(np.arange(len(counts)), counts)
        return cls(Buckets(np.random.default_rng(0).permutation(of)))

    def __len__(self):
        return len(self.buckets.of)

    def read(self, indices, draws):
        return {"index": indices, "bucket": self.buckets.of[indices], "noise": draws.uniform("x")}


def unchanged(batch, draws):
    return batch


@given(counts, st.integers(0, 10**6), *[st.sampled_from([1, 2])] * 2)
def test_all_ranks_take_one_bucket_whatever_the_layout(counts, step, ranks, microbatches):
    def batch(share):
        return TrainBatches(Sorted.of(counts), unchanged, share, 3, 10**7)[step]

    whole = batch(Share(8))
    assert len(set(whole["bucket"])) == 1
    for rank in range(ranks):
        share = Share(8, rank, ranks, microbatches)
        for name, column in batch(share).items():
            np.testing.assert_array_equal(column, whole[name][share.rows])


@given(counts, st.integers(0, 100))
def test_an_epoch_takes_what_each_bucket_owes_and_repeats_only_in_small_ones(counts, epoch):
    source = Sorted.of(counts)
    steps, batches = steps_per_epoch(source, 8), TrainBatches(source, unchanged, Share(8), 0, 10**7)
    seen = np.concatenate([batches[epoch * steps + n]["index"] for n in range(steps)])
    for bucket, count in enumerate(counts):
        own = seen[source.buckets.of[seen] == bucket]
        assert len(own) == (8 * max(1, count // 8) if count else 0)
        assert len(set(own)) == min(count, len(own))


def test_buckets_are_interleaved_anew_in_each_epoch():
    batches = TrainBatches(Sorted.of([160, 160]), unchanged, Share(8), 0, 80)
    first, second = np.reshape([batches[step]["bucket"][0] for step in range(80)], (2, 40))
    assert np.count_nonzero(np.diff(first)) > 10
    assert (first != second).any()


@given(counts, st.integers(1, 300), st.sampled_from([1, 2, 4]))
def test_evaluation_weighs_the_same_sample_once_with_buckets_as_without(counts, cap, ranks):
    def counted(source):
        found = []
        for rank in range(ranks):
            batches = EvalBatches(
                source, unchanged, Share(8, rank, ranks), 0, min(cap, sum(counts))
            )
            for number in range(len(batches)):
                batch, real = batches[number], batches.share.rows < batches.unpadded(number)
                assert not hasattr(source, "buckets") or len(set(batch["bucket"])) == 1
                np.testing.assert_array_equal(batch["weight"], real)
                found += zip(batch["index"][real], batch["noise"][real], strict=True)
        return Counter(found)

    class Plain:
        read = Sorted.of(counts).read

        def __len__(self):
            return sum(counts)

    assert counted(Sorted.of(counts)) == counted(Plain())


def test_a_picture_goes_to_the_nearest_ratio():
    aspects = np.array([0.01, 0.74, 0.76, 1.49, 1.51, 90])
    assert nearest_ratio(aspects, list(SIZES)).tolist() == [1, 1, 0, 0, 2, 2]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_a_header_gives_the_size_that_decoding_does(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encoded(noise(0, 10, 30), kind, exif=exif)
    assert (
        upright_size(content)
        == decode(content, 3).size
        == ((10, 30) if orientation == 6 else (30, 10))
    )


@pytest.mark.parametrize("form", ["siblings", "shard"])
def test_pictures_take_their_buckets_size_and_are_measured_once(form, tmp_path, capsys):
    shapes = {"square": (21, 20), "wide": (10, 33), "tall": (40, 19)}
    files = {
        f"{name}{n}.png": encoded(noise(n, *shape))
        for name, shape in shapes.items()
        for n in range(3)
    }
    files |= {name.replace("png", "txt"): name[:-5] for name in files}
    write(tmp_path / "data", files if form == "siblings" else {"a.tar": tar(files)})

    def opened():
        dataset = configured("captioned", f"root={tmp_path / 'data'}", "val_fraction=0")
        return in_buckets(dataset.open(), SIZES)

    batches = TrainBatches(opened().train, unchanged, Share(3), 0, 3)
    found = {
        (*set(decode_captions(b["caption"])), b["image"].shape[1:3])
        for b in map(batches.__getitem__, range(3))
    }
    assert found == {("square", (8, 8)), ("wide", (4, 8)), ("tall", (8, 4))}
    assert "Measuring" in "".join(capsys.readouterr())
    opened()
    assert "Measuring" not in "".join(capsys.readouterr())


def test_a_damaged_picture_joins_the_fullest_bucket_and_is_still_named(tmp_path):
    write(
        tmp_path / "data", {"a.png": noise(0, 8, 16), "b.png": b"not one", "c.png": noise(1, 8, 16)}
    )
    dataset = configured("image_folder", f"root={tmp_path / 'data'}", "val_fraction=0")
    source, rows = in_buckets(dataset.open(), SIZES).train, np.arange(3)
    assert source.buckets.of.tolist() == [1, 1, 1]
    with pytest.raises(UsageError, match=r"b\.png is not a picture"):
        source.read(rows, Draws(0, "eval", 0, rows))


def test_a_sliding_crop_keeps_the_short_side_whole_and_reaches_both_ends(tmp_path):
    ramp = np.broadcast_to(np.arange(0, 240, 20, dtype=np.uint8), (4, 12))
    write(tmp_path / "data", {"a.png": Image.fromarray(ramp)})
    settings = "image_size=4", "crop_area=null", "slide=true", "flip=false", "val_fraction=0"
    source = configured("image_folder", f"root={tmp_path / 'data'}", *settings).open().train
    images = source.read(np.zeros(100, int), Draws(0, "train", 0, np.arange(100)))["image"]
    assert {tuple(each[0, :, 0]) for each in images} == {
        tuple(ramp[0, n : n + 4]) for n in range(9)
    }
