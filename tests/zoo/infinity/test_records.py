import json

import numpy as np
import pytest

from pictures import configured, noise, read_all, write
from twinstep import Draws, UsageError
from twinstep.data.captions import decode_captions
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
