"""How a shard's members become samples, which is the same with an index and in a stream."""

import json

import pytest

from pictures import pairs, plain, tar, write
from shard_sets import captions, on_layout, shard_set
from twinstep import UsageError
from twinstep.data.images.captioned.dataset import Captioned
from twinstep.data.released import format_1_rules

RIGHT, WRONG, TEXT = "right picture", "wrong picture", "right caption"
LAYOUTS = {
    "named fields": ({"input.png": RIGHT, "label.txt": TEXT}, {}),
    "a named caption": ({"jpg": RIGHT, "json": {"text": "no"}, "caption.txt": TEXT}, {}),
    "a named picture": ({"txt": TEXT, "image.PNG": RIGHT, "cls": "3"}, {}),
    "after the picture's name": ({"png": RIGHT, "png.txt": TEXT}, {}),
    "further fields": ({"depth.png": WRONG, "png": RIGHT, "txt": TEXT, "de.txt": "no"}, {}),
    "usual names": (
        {"mask.png": WRONG, "image.png": RIGHT, "caption.txt": TEXT, "url.txt": "u"},
        {},
    ),
    "usual names before a pair": (
        {"image.png": RIGHT, "caption.txt": TEXT, "mask.png": WRONG, "mask.txt": "no"},
        {},
    ),
    "JSON before another text": ({"png": RIGHT, "url.txt": "no", "json": {"caption": TEXT}}, {}),
    "JSON without a caption": ({"png": RIGHT, "label.txt": TEXT, "json": {"width": 8}}, {}),
    "a chosen suffix": ({"jpg": RIGHT, "png": WRONG, "txt": TEXT}, {"image_column": "jpg"}),
    "a chosen name that a text shares": (
        {"left.png": RIGHT, "left.txt": TEXT, "right.png": WRONG, "right.txt": "no"},
        {"image_column": "left", "caption_column": "left.txt"},
    ),
    "another suffix": ({"png": RIGHT, "caption": TEXT}, {}),
    "JSON": ({"png": RIGHT, "json": {"width": 8, "Caption": TEXT}}, {}),
    "a list in JSON": ({"rgb.png": RIGHT, "meta.json": {"captions": [TEXT, ""]}}, {}),
    "a chosen entry": (
        {"png": RIGHT, "txt": "no", "json": {"caption": "no", "blip": TEXT}},
        {"caption_column": "blip"},
    ),
    "chosen fields": (
        {"left.png": WRONG, "right.png": RIGHT, "de.txt": "no", "en.txt": TEXT, "left.txt": "no"},
        {"image_column": "right", "caption_column": "en.txt"},
    ),
    "unknown suffixes": (
        {"img": RIGHT, "prompt": TEXT},
        {"image_column": "img", "caption_column": "prompt"},
    ),
}


def shard_of(fields, root):
    def content(value, n):
        if isinstance(value, dict):
            return json.dumps(value).replace(TEXT, f"né{n}")
        return {RIGHT: plain(n), WRONG: plain(99), TEXT: f"né{n}"}.get(value, value)

    members = {f"v1.0/{n:04}.{k}": content(v, n) for n in range(3) for k, v in fields.items()}
    return write(root, {"0.tar": tar(members)})


def found(root, stream, **settings):
    data = Captioned(root=str(root), image_size=4, val_fraction=0, stream=stream, **settings).open()
    if not stream:
        return pairs(data.train)
    (batch,), _ = on_layout(data, 1, 3)
    return sorted(zip(batch["image"][:, 0, 0, 0].tolist(), captions([batch]), strict=True))


@pytest.mark.parametrize("stream", [None, True])
@pytest.mark.parametrize(("fields", "settings"), LAYOUTS.values(), ids=LAYOUTS)
def test_each_picture_gets_its_caption(fields, settings, stream, root):
    assert found(shard_of(fields, root), stream, **settings) == [(n, f"né{n}") for n in range(3)]


@pytest.mark.parametrize("stream", [None, True])
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"l.png": RIGHT, "r.png": WRONG, "txt": TEXT}, r"l\.png, r\.png.*image_column=l\.png"),
        ({"jpg": RIGHT, "png": WRONG, "txt": TEXT}, "fields jpg, png.*image_column=jpg"),
        ({"png": RIGHT, "de.txt": "x", "en.txt": TEXT}, r"de\.txt, en\.txt.*caption_column="),
        ({"png": RIGHT, "json": {"blip": TEXT}}, "no caption in its .json member, but blip"),
        ({"png": RIGHT, "json": "{"}, "is not JSON"),
        ({"png": RIGHT, "json": {"caption": {"en": TEXT}}}, "is not text"),
    ],
)
def test_an_unclear_sample_is_named(fields, message, stream, root):
    with pytest.raises(UsageError, match=message):
        found(shard_of(fields, root), stream)


@pytest.mark.parametrize("stream", [None, True])
@pytest.mark.parametrize(("absent", "kind"), [("1.png", "picture"), ("1.txt", "caption")])
def test_a_further_field_does_not_stand_in_for_a_missing_one(absent, kind, stream, root):
    fields = {"png": plain(1), "depth.png": plain(99), "txt": "a", "de.txt": "b"}
    members = {f"{n}.{field}": each for n in range(3) for field, each in fields.items()}
    del members[absent]
    with pytest.raises(UsageError, match=f"has no {kind}"):
        found(write(root, {"0.tar": tar(members)}), stream)


def test_an_indexed_val_root_inside_the_root_is_trained_on_only_in_format_1(root):
    settings = Captioned(root=str(shard_set(root, [2, 3])), val_root=str(root / "s-001.tar"))
    assert len(settings.open().train) == 2
    with format_1_rules():
        assert len(settings.open().train) == 5


def test_a_run_of_format_1_keeps_its_rows(root):
    members = {"a.png": plain(1), "a.txt": "a", "b.in.png": plain(2), "b.out.txt": "b"}
    write(root, {"0.tar": tar(members)})
    assert found(root, None) == [(1, "a"), (2, "b")]
    with format_1_rules():
        assert found(root, None, skip_damaged=True) == [(1, "a"), (0, ""), (0, "")]
