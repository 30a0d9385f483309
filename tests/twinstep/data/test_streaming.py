"""Tar shards without an index."""

import json
import os
import re
import shutil
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pytest

from pictures import configured, encoded, noise, plain, read_all, tar, write
from shard_sets import assert_equal_batches, captions, on_layout, shard, shard_set, take
from twinstep import UsageError
from twinstep.data import remote
from twinstep.data.batches import Share
from twinstep.data.images.aspects import in_buckets
from twinstep.data.images.captioned import dataset
from twinstep.data.images.captioned.dataset import Captioned
from twinstep.data.preparing import prepared

BIG = 400_000
"""Pads a sample so that a window of 1 MiB holds three."""


def opened(root, **settings):
    usual = {"image_size": 4, "stream": True, "val_fraction": 0, "caption_bytes": 8}
    return Captioned(root=str(root), **usual | settings).open()


def everything(sizes):
    return [f"{number}/{n}" for number, size in enumerate(sizes) for n in range(size)]


def test_an_epoch_has_each_sample_once_and_the_next_has_another_order(root):
    data = opened(shard_set(root, [8] * 8), lanes=4)
    seen = captions(on_layout(data, 16, 8)[0])
    assert sorted(seen[:64]) == sorted(seen[64:]) == sorted(everything([8] * 8))
    assert seen[:64] != seen[64:] and len({each[0] for each in seen[:8]}) == 4
    assert [each[2] for each in seen[:32] if each[0] == seen[0][0]] != list("01234567")
    assert captions(on_layout(data, 2, 8, seed=1)[0]) != seen[:16]


def test_any_layout_continues_any_other_exactly(root):
    data = opened(shard_set(root, [7, 2, 5, 8, 1], BIG), shuffle_mb=1)
    whole, end = on_layout(data, 8, 8)
    for stop, before, after in [(1, (2, 1), (8, 1)), (3, (2, 2), (1, 1)), (5, (4, 1), (2, 1))]:
        first, position = on_layout(data, stop, 8, *before)
        saved = json.loads(json.dumps(position))
        rest, last = on_layout(data, 8 - stop, 8, *after, start=stop, position=saved)
        assert_equal_batches(first + rest, whole)
        assert last == end
    assert any(start for _, start, *_ in saved["cursors"].values()), "No window was sought."


def test_a_rank_opens_only_the_shards_of_its_own_lanes(root):
    data = opened(shard_set(root, [12] * 8, 100_000), shuffle_mb=1)
    own = {each[0] for each in captions(take(data, 2, Share(8, 1, 2))[0])}
    for number in set("01234567") - own:
        (root / f"s-00{number}.tar").unlink()
    assert len(own) == 4 and take(data, 2, Share(8, 1, 2))
    with pytest.raises(UsageError, match="is gone since the run started"):
        take(data, 2, Share(8, 0, 2))


def test_moved_and_compressed_shards_give_the_same_stream(root, tmp_path):
    data = opened(shard_set(root, [7, 5], BIG), shuffle_mb=1)
    moved = opened(shutil.copytree(root, tmp_path / "moved"), shuffle_mb=1)
    assert moved.fingerprint == data.fingerprint
    packed = {f"{n}.tgz": shard(n, size, BIG, "w:gz") for n, size in enumerate([7, 5])}
    zipped = opened(write(tmp_path / "gz", packed), shuffle_mb=1)
    first, position = on_layout(zipped, 2, 4)
    rest, _ = on_layout(zipped, 2, 4, start=2, position=position)
    assert_equal_batches(first + rest, on_layout(data, 4, 4)[0])
    write(root, {"s-002.tar": shard(2, 1)})
    assert opened(root).fingerprint != data.fingerprint


def test_held_out_shards_and_their_pictures_are_never_trained_on(root, capsys):
    shard_set(root, [2] * 50)
    held = captions([read_all(opened(root, val_fraction=0.1).val)])
    assert len(held) == 8, "By default, four whole shards are held out."
    assert "Holding out 4 shards, not 5" in capsys.readouterr().out
    number, n = map(int, held[0].split("/"))
    other = next(each for each in range(50) if f"{each}/0" not in held)
    again = {"x.png": encoded(noise(1000 * number + n, 8, 8)), "x.txt": "again"}
    write(root, {f"s-{other:03}.tar": tar(again | {"y.png": plain(1), "y.txt": "new"})})
    data = opened(root, val_fraction=0.1, lanes=1)
    batches, position = on_layout(data, 1, 91)
    assert Counter(captions(batches)) == Counter(
        {*everything([2] * 50), "new"} - {*held, f"{other}/0", f"{other}/1"}
    )
    assert data.stream.counts(position)["held_out_repeats"] == 1
    assert len(opened(root, val_fraction=0.2).val) in (19, 20)


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        (["cc-train-0000.tar", "cc-validation-0000.tar", "cc-test-0000.tar"], ""),
        (["seg_train/0.tar", "dev/0.tar", "seg_test/0.tar"], ""),
        (["a/train/0.tar", "a/val/0.tar", "a/test/0.tar"], "/**/*.tar"),
        (["train/0.tar", "val/0.tar", "test/0.tar"], "/{train,val,test}/?.tar"),
    ],
)
def test_splits_follow_the_shared_names(names, pattern, root, capsys):
    write(root, {name: shard(number, 1) for number, name in enumerate(names)} | {"._0.tar": b"x"})
    data = opened(f"{root}{pattern}", val_fraction=0.1)
    assert set(captions(on_layout(data, 2, 2)[0])) == {"0/0"}
    assert captions([read_all(data.val), read_all(data.further["test"]())]) == ["1/0", "2/0"]
    assert f"val: {names[1].removeprefix('a/')}" in capsys.readouterr().out


def test_a_pattern_over_split_folders_keeps_them_apart_in_an_index_too(root):
    write(root, {"train/0.tar": shard(0, 1), "val/0.tar": shard(1, 1)})
    data = opened(root / "*/*.tar", stream=None, val_fraction=0.1)
    assert captions([read_all(data.train), read_all(data.val)]) == ["0/0", "1/0"]


def test_too_few_lanes_are_warned_of(root, capsys):
    shard_set(root, [1] * 4)
    take(opened(root), 1, Share(5))
    assert "batch_size=5 draws on 1 shard(s) at a time, and not on 4" in capsys.readouterr().err
    take(opened(root, lanes=2), 1, Share(4, ranks=4))
    assert "read 2 times over. A new run with dataset.lanes=4" in capsys.readouterr().err


def test_a_val_root_inside_the_root_is_left_out_of_training(root):
    data = opened(shard_set(root, [2, 2]), val_root=str(root / "s-001.tar"), val_fraction=0.1)
    assert set(captions(on_layout(data, 3, 2)[0])) == {"0/0", "0/1"}


DAMAGE = {
    "cut in a header": (shard(1, 4)[:4200], 2, "breaks off at byte 4,096"),
    "cut in a member": (shard(1, 4)[:4700], 2, "breaks off in 0002.png"),
    "zeroed": (shard(1, 2)[:4096] + bytes(4096) + shard(1, 6)[8192:], 2, "follows its end marker"),
    "joined with cat": (shard(1, 2) + shard(1, 3), 2, "follows its end marker"),
    "no tar file": (b"<html>" * 100, 0, "not a whole tar file"),
    "empty": (b"", 0, "not a whole tar file"),
    "without samples": (tar({"notes.md": "x"}), 0, "holds no picture and no caption"),
}


@pytest.mark.parametrize(("content", "usable", "reason"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_shard_stops_the_run_or_is_counted(content, usable, reason, root, capsys):
    write(shard_set(root, [1] * 9), {"s-001.tar": content})
    with pytest.raises(UsageError, match=rf"s-001\.tar.*{reason}.*skip_damaged=true"):
        on_layout(opened(root, lanes=1), 12, 1)
    data = opened(root, lanes=1, skip_damaged=True)
    batches, position = on_layout(data, 8 + usable, 1)
    assert sorted(captions(batches)) == everything([1, usable, *[1] * 7])
    assert data.stream.counts(position)["damaged_shards"] == 1
    assert reason in capsys.readouterr().err


def test_damage_ahead_stops_the_run_only_at_its_own_step(root):
    order = captions(on_layout(opened(shard_set(root, [1] * 9), lanes=1), 9, 1)[0])
    step = next(n for n in range(2, 9) if order[n][0] in "1246")  # These are not read at the start.
    os.truncate(root / f"s-00{order[step][0]}.tar", 100)
    data = opened(root, lanes=1)
    _, position = on_layout(data, step, 1)
    with pytest.raises(UsageError, match="not a whole tar file"):
        on_layout(data, 1, 1, start=step, position=position)


def test_damaged_samples_keep_their_rows_without_weight(root):
    members = {"a.png": plain(1), "a.txt": "a", "b.png": b"junk", "b.txt": "b", "c.png": plain(3)}
    write(root, {"0.tar": tar(members | {"d.txt": "d"})})
    with pytest.raises(UsageError, match=r" in .*0\.tar (has no|is not a) .*skip_damaged"):
        on_layout(opened(root), 1, 4)
    with pytest.warns(UserWarning, match="It is skipped") as said:
        (batch,), _ = on_layout(opened(root, skip_damaged=True), 1, 4)
    reasons = " ".join(sorted(str(each.message) for each in said))
    assert re.search(
        r"b\.png.* is not a picture.*c\.png.* no caption.*d\.txt.* no picture", reasons
    )
    assert (batch["damaged"].sum(), batch["weight"].sum()) == (3, 1)


def test_names_with_dots_still_come_in_small_windows(root):
    members = {}
    for n in range(24):
        picture = encoded(plain(n)) + bytes(BIG // 4)
        members |= {f"2024.01.{n}.png": picture, f"2024.01.{n}.txt": f"{n}"}
    batches, position = on_layout(opened(write(root, {"0.tar": tar(members)}), shuffle_mb=1), 1, 24)
    assert sorted(map(int, captions(batches))) == [*range(24)] and position["cursors"]["0"][1] > 0


def test_a_window_never_ends_inside_a_sample(root):
    members = {}
    for n in range(7):
        picture = encoded(plain(n)) + bytes(BIG)
        members |= {f"{n}.left.json": "{}", f"{n}.left.png": picture, f"{n}.txt": f"{n}"}
    batches, position = on_layout(opened(write(root, {"0.tar": tar(members)}), shuffle_mb=1), 1, 7)
    assert sorted(captions(batches)) == list("0123456") and position["cursors"]["0"][1] > 0


@pytest.mark.parametrize("keys", ["000111", "012012"])
def test_a_repeated_name_begins_a_new_sample(keys, root):
    parts = [tar({f"{key}.png": plain(n), f"{key}.txt": f"{n}"}) for n, key in enumerate(keys)]
    write(root, {"0.tar": b"".join(each[:2048] for each in parts) + bytes(1024)})
    (batch,), _ = on_layout(opened(root), 1, 6)
    found = zip(batch["image"][:, 0, 0, 0].tolist(), captions([batch]), strict=True)
    assert sorted(found) == [(n, f"{n}") for n in range(6)]


def test_keys_and_files_that_give_no_sample_are_counted(root, capsys):
    members = {"0.png": plain(0), "0.txt": "a", "1.json": "{}", "2.jxl": "x", "2.json": "{}"}
    others = dict.fromkeys(["5.zip", "val.csv", "0.parquet", "0_stats.json"], b"x")
    write(root, {"0.tar": tar(members), "val.tar": tar(members | {"0.png": plain(1)})} | others)
    data = opened(root, val_fraction=0.1)
    assert data.stream.counts(on_layout(data, 1, 1)[1])["keys_without_picture"] == 2
    said = capsys.readouterr().err
    assert said.count("skipped 2 key(s) without a picture") == 2
    assert re.search(r"skipped 2 file\(s\) that are not \.tar.*5\.zip.*val\.csv", said)


def test_the_epoch_counts_bytes_and_a_poor_order_is_warned_of(root, capsys):
    data = opened(shard_set(root / "unequal", [44, 4, 4, 4]))
    counts = data.stream.counts(on_layout(data, 5, 4)[1])
    assert counts["shards"] >= 3 and counts["epoch"] == pytest.approx(20 / 56, abs=0.06)
    assert re.search(r"misses at least \d\d%.*dataset.lanes=1 ", capsys.readouterr().err)
    data = opened(shard_set(root / "few", [7, 7], BIG), shuffle_mb=1)
    assert data.stream.counts(on_layout(data, 7, 2)[1])["epoch"] == pytest.approx(1)
    said = capsys.readouterr().err
    assert "nearly in the files' order" in said and "misses" not in said


def test_a_test_split_is_said_to_be_uncompared_and_a_lost_copy_is_made_again(
    root, tmp_path, capsys
):
    write(root, {f"{name}/0.tar": shard(n, 1) for n, name in enumerate(["train", "val", "test"])})
    opened(root, val_fraction=0.1, cache=str(tmp_path / "own"))
    assert "test split is not compared" in capsys.readouterr().out
    shutil.rmtree(next((tmp_path / "own").rglob("shards")))
    data = opened(root, val_fraction=0.1, cache=str(tmp_path / "own"))
    assert captions([read_all(data.val), read_all(data.further["test"]())]) == ["1/0", "2/0"]
    assert "test split is not compared" in capsys.readouterr().err


@pytest.mark.parametrize("start", ["s3://KEY:SE/CRET", "https://SECRET", "hf://me:SECRET"])
def test_credentials_in_a_url_are_refused_and_masked(start):
    with pytest.raises(UsageError, match=r"://\*\*\*@bucket/a has credentials") as raised:
        remote.check_url("dataset.root", f"{start}@bucket/a")
    assert "CRET" not in str(raised.value)


@dataclass
class Wrapped:
    source: object
    table: np.ndarray | None = None

    def __len__(self):
        return len(self.source)

    def read(self, indices, draws):
        return self.source.read(indices if self.table is None else self.table[indices], draws)


def test_a_model_may_wrap_a_stream_but_not_index_it(root):
    data = opened(shard_set(root, [40, 40]))
    wrapped = prepared(data, lambda each: replace(each, train=Wrapped(each.train)))
    assert_equal_batches(on_layout(wrapped, 2, 4)[0], on_layout(data, 2, 4)[0])
    with pytest.raises(UsageError, match=r"Wrapped, which needs random access.*stream=false"):
        prepared(data, lambda each: replace(each, train=Wrapped(each.train, np.arange(64))))
    with pytest.raises(UsageError, match=r"2 buckets by aspect ratio.*stream=false"):
        in_buckets(data, {1.0: (4, 4), 0.5: (4, 8)})
    (batch,), _ = on_layout(in_buckets(data, {0.5: (4, 8)}), 1, 4)
    assert batch["image"].shape == (4, 4, 8, 3)


def test_too_many_shards_to_index_name_the_key(root, monkeypatch, capsys):
    monkeypatch.setattr(dataset, "MOST_INDEXED_SHARDS", 2)
    for stream in (None, False):
        assert len(opened(shard_set(root / str(stream), [1] * 3), stream=stream).train) == 3
        assert ("dataset.stream=true" in capsys.readouterr().err) == (stream is None)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["lanes=4"], "dataset.lanes has no effect"),
        (["retries=1"], "dataset.retries has no effect"),
        (["stream=true", "format=table"], "dataset.format=table cannot be streamed"),
        (["stream=true"], "is one shard.*val_fraction=0"),
        (["stream=true", "val_root={root}"], "names all the shards"),
        (["stream=true", "root={root}/s-{{000..001}}.tar"], r"s-001\.tar, but there is no"),
    ],
)
def test_what_cannot_work_is_refused(keys, message, root):
    shard_set(root, [2])
    with pytest.raises(UsageError, match=message):
        configured("captioned", f"root={root}", *(key.format(root=root) for key in keys)).open()
