import json

import numpy as np
import pytest

from pictures import configured, noise, plain, read_all, write
from twinstep import Draws, UsageError
from twinstep.data.captions import decode_captions
from twinstep.data.released import format_1_rules
from twinstep_zoo.infinity import Infinity
from twinstep_zoo.infinity.baselines import Miscaptioned

LONG = "One. Two. Three. Four."
RECORDS = [
    {"image_path": "a.png", "h_div_w": 1.0, "long_caption": LONG},
    {"image_path": "a.png", "h_div_w": 1.0, "long_caption": LONG, "text": "Café --ar 1:1"},
    {"image_path": "b.png", "h_div_w": 0.49, "long_caption": LONG, "long_caption_type": "model"},
]


@pytest.fixture
def opened(tmp_path):
    def call(records=RECORDS, *overrides, start="", end="\n"):
        text = start + "".join(json.dumps(each, ensure_ascii=False) + end for each in records)
        write(
            tmp_path / "data",
            {"1.000_3.jsonl": text, "a.png": noise(0, 9, 9), "b.png": noise(1, 9, 18)},
        )
        places = f"root={tmp_path / 'data'}", f"cache={tmp_path / 'cache'}"
        return configured(
            "infinity_records", *places, "image_size=64", "val_fraction=0", *overrides
        ).open()

    return call


def captions(source, row):
    return set(source.captions(np.full(200, row), Draws(0, "train", 0, np.arange(200))))


@pytest.mark.parametrize("saved", [{}, {"start": "\ufeff", "end": "\r\n\r\n"}])
def test_each_kind_of_record_gives_its_captions(opened, saved):
    source = opened(**saved).train
    assert [captions(source, row) for row in range(3)] == [
        {LONG},
        {LONG, "Café"},
        {"One. Two", "One. Two. Three", "One. Two. Three. Four"},
    ]


def test_the_rules_can_be_switched_off(opened):
    source = opened(RECORDS, "vary_length=false", "short_chance=0").train
    assert [captions(source, row) for row in range(3)] == [{LONG}] * 3


def test_buckets_follow_the_stated_ratio_and_a_wrong_one_is_damage(opened):
    records = [*RECORDS, RECORDS[2] | {"h_div_w": 2}]
    model, rows = Infinity(text_encoder="builtin"), np.array([3])
    source = model.prepare_data(opened(records)).train
    assert [source.sizes[each] for each in source.buckets.of] == [
        (64, 64),
        (64, 64),
        (32, 64),
        (64, 32),
    ]
    with pytest.raises(
        UsageError, match=r"b\.png has a height over width of 0\.500, but h_div_w says 2"
    ):
        source.read(rows, Draws(0, "train", 0, rows))
    skipping = model.prepare_data(opened(records, "skip_damaged=true")).train
    batch = model.prepare(skipping.read(rows, draws := Draws(0, "train", 0, rows)), draws, "train")
    assert (batch["weight"].tolist(), batch["text_length"].tolist()) == ([0], [1])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"image_path": "a.png", "long_caption": "x"}, "no column h_div_w"),
        (RECORDS[0] | {"h_div_w": "tall"}, "line 1, needs an h_div_w above 0"),
        (RECORDS[0] | {"text": ["x"]}, "line 1, has a caption that is not text"),
    ],
)
def test_a_bad_record_is_named(opened, record, message):
    with pytest.raises(UsageError, match=message):
        opened([record])


def test_shuffled_captions_are_the_same_ones_and_none_stays(opened):
    source = opened([RECORDS[0] | {"long_caption": f"n{n}"} for n in range(9)]).train
    true, false = (
        decode_captions(read_all(each)["caption"]) for each in (source, Miscaptioned.of(source))
    )
    assert sorted(false) == true and all(a != b for a, b in zip(true, false, strict=True))


def manifest(root, records, *overrides):
    lines = (json.dumps({"h_div_w": 1, "long_caption": "x"} | each) for each in records)
    write(root, {"splits/1.000_2.jsonl": "\n".join(lines)})
    places = f"root={root / 'splits'}", f"cache={root / 'cache'}"
    return configured("infinity_records", *places, "image_size=8", *overrides).open


def shades(source):
    return read_all(source)["image"][:, 0, 0, 0].tolist()


def test_paths_may_start_from_the_working_folder(tmp_path, monkeypatch, capsys):
    write(tmp_path, {"a/data/1.png": plain(10), "b/data/1.png": plain(20)})
    opened = manifest(tmp_path, [{"image_path": "data/1.png"}])
    for name, shade in {"a": 10, "b": 20}.items():
        monkeypatch.chdir(tmp_path / name)
        assert shades(opened().train) == [shade]
        assert f"working folder, {tmp_path / name}" in capsys.readouterr().out
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=r"None of the pictures .* dataset\.images="):
        opened()


def test_paths_that_may_start_from_either_folder_are_refused(tmp_path, monkeypatch, capsys):
    write(tmp_path, {"1.png": plain(10), "splits/1.png": plain(20)})
    monkeypatch.chdir(tmp_path)
    records = [{"image_path": "1.png"}]
    with pytest.raises(UsageError, match=r"line 1, may mean .*splits/1\.png or .*dataset\.images"):
        manifest(tmp_path, records)()
    assert shades(manifest(tmp_path, records, "images=.")().train) == [10]
    with format_1_rules():
        assert shades(manifest(tmp_path, records)().train) == [20]
    assert "It is unclear" in capsys.readouterr().err
    monkeypatch.chdir(tmp_path / "splits")
    assert shades(manifest(tmp_path, records)().train) == [20]


def test_paths_of_both_kinds_in_one_file_are_refused(tmp_path, monkeypatch):
    write(tmp_path, {"1.png": plain(10), "splits/2.png": plain(20)})
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=r"line 2, names .*, but .* line 1, names"):
        manifest(tmp_path, [{"image_path": "1.png"}, {"image_path": "2.png"}])()


@pytest.mark.parametrize("by", ["field", "folder"])
def test_the_splits_that_records_name_are_kept_apart(by, tmp_path):
    names, records = ["train", "val", "train", "test"], []
    for n, name in enumerate(names):
        path = f"{name}/{n}.png" if by == "folder" else f"{n}.png"
        write(tmp_path / "splits", {path: plain(n)})
        records.append({"image_path": path} | ({"split": name} if by == "field" else {}))
    data = manifest(tmp_path, records)()
    found = data.train, data.val, data.further["test"]()
    assert [shades(each) for each in found] == [[0, 2], [1], [3]]
    with pytest.raises(UsageError, match=r"remove it with '~dataset\.val_fraction'"):
        manifest(tmp_path, records, "val_fraction=0.001")()
    with format_1_rules():
        assert len(manifest(tmp_path, records, "val_fraction=0")().train) == 4
