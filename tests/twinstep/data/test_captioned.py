"""Captions in sibling files, tables and tar shards."""

import csv
import io
import json
import shutil
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pictures import configured, pairs, plain, read_all, tar, write
from twinstep import UsageError
from twinstep.data.batches import Share, TrainBatches
from twinstep.data.captions import decode_captions, encode_captions
from twinstep.data.images.captioned.dataset import Captioned
from twinstep.data.shuffling import shuffled_locally
from twinstep.data.tables import Column, read_table

PICTURES = {"a.png": plain(1), "é b.PNG": plain(2)}
EXPECTED = [(1, 'a "café"; big, red'), (2, "two\nlines")]
TEXTS = {"a.txt": EXPECTED[0][1], "é b.txt": EXPECTED[1][1]}
CSV = 'image,caption\na.png,"a ""café""; big, red"\né b.PNG,"two\nlines"\n'
SEMICOLONS = CSV.replace("image,", "image;").replace(',"', ';"')
JSON_LINES = "".join(
    json.dumps({"Image_Path": name, "text": "short", "long_caption": caption}) + "\r\n\r\n"
    for name, (_, caption) in zip(PICTURES, EXPECTED, strict=True)
)
FORMS = {
    "siblings": PICTURES | TEXTS,
    "table": PICTURES | {"metadata.csv": CSV},
    "shards": {"0.tar": tar(PICTURES | TEXTS)},
}


def opened(root, **settings):
    return Captioned(root=str(root), image_size=4, **{"val_fraction": 0} | settings).open()


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_examples_wherever_it_lies(form, root, tmp_path):
    data = opened(write(root, FORMS[form]))
    assert pairs(data.train) == EXPECTED
    assert (data.facts["num_classes"], read_all(data.train)["label"].tolist()) == (1, [0, 0])
    moved = shutil.copytree(root, tmp_path / "moved", copy_function=shutil.copy)
    assert opened(moved).fingerprint == data.fingerprint


@pytest.mark.parametrize("form", FORMS)
def test_an_edited_caption_is_noticed(form, root):
    before = opened(write(root, FORMS[form])).fingerprint
    for name in FORMS[form].keys() - PICTURES.keys():
        (root / name).write_bytes((root / name).read_bytes().replace(b"big", b"old"))
    data = opened(root)
    assert "old" in pairs(data.train)[0][1] and data.fingerprint != before


@pytest.mark.parametrize("form", FORMS)
def test_split_folders_hold_any_form(form, root):
    for split in ("train", "valid"):
        write(root / split, FORMS[form])
    data = configured("captioned", f"root={root}", "image_size=4").open()
    assert pairs(data.train) == pairs(data.val) == EXPECTED


@pytest.mark.parametrize("form", FORMS)
def test_a_long_caption_is_refused_before_training(form, root):
    with pytest.raises(UsageError, match=r"a\.png .*19 bytes, above dataset\.caption_bytes=12"):
        opened(write(root, FORMS[form]), caption_bytes=12)
    source = opened(root, caption_bytes=12, skip_damaged=True).train
    assert pairs(source) == [(0, ""), EXPECTED[1]]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (FORMS["siblings"] | {"z.png": plain(3)}, r"z\.png has no caption"),
        (PICTURES | {"t.csv": CSV + "a.png,\n"}, r"a\.png has no caption"),
        (PICTURES | {"t.csv": CSV + "z.png,lost\n"}, r"z\.png is missing"),
        ({"0.tar": tar(PICTURES | TEXTS | {"z.png": plain(3)})}, r"z\.png in .*0\.tar has no cap"),
        ({"0.tar": tar(PICTURES | TEXTS | {"z.txt": "lost"})}, r"z\.txt in .*0\.tar has no pic"),
    ],
)
def test_half_an_example_stops_the_start_unless_it_is_skipped(files, message, root):
    with pytest.raises(UsageError, match=message):
        opened(write(root, files))
    assert sorted(pairs(opened(root, skip_damaged=True).train)) == [(0, ""), *EXPECTED]


@pytest.mark.parametrize(
    ("name", "text"), [("a.txt", "città è"), ("t.csv", "image,caption\na.png,città è")]
)
def test_the_captions_encoding_can_be_named(name, text, root):
    write(root, {"a.png": plain(1), name: text.encode("mac-roman")})
    assert pairs(opened(root, encoding="mac-roman").train) == [(1, "città è")]


def test_sibling_files_from_windows(root):
    texts = {"a.png.TXT": "\ufeffcafé\r\nde.utf8=Kaffee\r\n", "é b.txt": "thé\r\n".encode("utf-16")}
    write(root, PICTURES | texts | {"licences.csv": "name,terms\n"})
    assert pairs(opened(root, format="txt", first_line=True).train) == [(1, "café"), (2, "thé")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        pytest.param("t.csv", "\ufeff" + CSV, id="BOM"),
        pytest.param("t.csv", CSV.replace("\n", "\r\n"), id="CRLF"),
        pytest.param("t.csv", CSV.replace("\n", "\r"), id="CR"),
        pytest.param("t.csv", SEMICOLONS, id="semicolons"),
        pytest.param("t.csv", "sep=;\n" + SEMICOLONS, id="Excel's hint"),
        pytest.param("t.csv", "\n" + CSV.replace("\né", "\n\n,\n \né") + ",\n", id="empty rows"),
        pytest.param("t.csv", "Image captions, 2024\n\n" + SEMICOLONS, id="title"),
        pytest.param("T.CSV", CSV.replace("image,caption", " File Name ,CAPTION"), id="case"),
        pytest.param("t.csv", CSV.replace(',"', ', "'), id="spaces"),
        pytest.param("t.csv", CSV.replace("\né", "\nimage,caption\né"), id="joined files"),
        pytest.param("t.csv", CSV.replace("é b", ".\\e\u0301 b"), id="other systems' paths"),
        pytest.param("t.csv", CSV.replace(" red", "\xa0red\0"), id="invisible characters"),
        pytest.param("t.csv", CSV.encode("cp1252"), id="Windows-1252"),
        pytest.param("t.tsv", CSV.replace(",c", "\tc").replace(',"', '\t"').encode("utf-16")),
        pytest.param("t.jsonl", "\ufeff" + JSON_LINES, id="JSON Lines"),
    ],
    ids=lambda value: value if len(value) < 9 else "UTF-16",
)
def test_tables_as_people_save_them(name, content, root):
    assert pairs(opened(write(root, PICTURES | {name: content})).train) == EXPECTED


@pytest.mark.parametrize("captions", [['"Hi" she said', "x"], ['"open', 'a 12"']])
def test_quotes_in_an_unquoted_tsv_are_text(captions, root):
    rows = [f"{name}\t{caption}\n" for name, caption in zip(PICTURES, captions, strict=True)]
    write(root, PICTURES | {"t.tsv": "filepath\ttitle\n" + "".join(rows)})
    assert [caption for _, caption in pairs(opened(root).train)] == captions


@given(st.lists(st.text('ab,;|"\n é', min_size=1), min_size=1), st.sampled_from(",;\t|"))
def test_whatever_csv_writes_is_read_back(tmp_path_factory, captions, delimiter):
    text, path = io.StringIO(), tmp_path_factory.getbasetemp() / "written.csv"
    csv.writer(text, delimiter=delimiter).writerows([("k", "v"), *(("x", c) for c in captions)])
    path.write_bytes(text.getvalue().encode())
    rows = read_table(path, [Column("", ["k"]), Column("", ["v"])])
    assert [value for _, (_, value) in rows] == [caption.strip() for caption in captions]


def test_tables_name_their_splits_columns_and_folder(root, tmp_path):
    images = write(tmp_path / "pictures", PICTURES)
    rows = {"train": "a.png,en,de", "val": "é b.PNG,one,eins", "test": "lost.png,no,nein"}
    write(root, {f"{split}.csv": f"foto,text,german\n{row}" for split, row in rows.items()})
    keys = "image_column=foto", "caption_column=German", f"images={images}", "image_size=4"
    data = configured("captioned", f"root={root}", *keys).open()
    assert (pairs(data.train), pairs(data.val)) == ([(1, "de")], [(2, "eins")])


def test_a_list_of_captions_gives_an_example_for_each(root):
    write(root, {"images/a.png": plain(1), "t.jsonl": '{"image": "a.png", "captions": ["x", "y"]}'})
    assert pairs(opened(root / "t.jsonl").train) == [(1, "x"), (1, "y")]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "pictures but no captions"),
        ({"t.csv": ""}, "no column image"),
        ({"t.csv": "Title\nimage;words\n"}, r"no column caption.*image, words.*caption_column="),
        ({"t.csv": "image,caption\n"}, "t.csv has no rows"),
        ({"t.csv": CSV + "a.png,big, red\n"}, "line 5, has 3 cells"),
        ({"t.csv": CSV + 'a.png,"open\na.png,x\n'}, "line 5, cannot be read"),
        ({"t.csv": CSV + ",alone\n"}, "line 5, has no picture's path"),
        ({"t.csv": "image,caption\nz.png,x"}, r"z\.png.*dataset\.images="),
        ({"t.csv": b"PK\x03\x04"}, "is not text"),
        ({"t.jsonl": '{"image": "a.png", "words": "x"}'}, "line 1, has no column caption"),
        ({"t.jsonl": JSON_LINES[:-9]}, "line 3, is not one whole JSON object"),
        ({"0.tar": tar(PICTURES)}, "no picture with a caption"),
        ({"0.tar": b"<html>"}, "0.tar is not a whole tar file"),
        ({"0.tar": tar(TEXTS)[:520]}, "0.tar is not a whole tar file"),
        ({"0.tar": tar(TEXTS)[:1100]}, "breaks off at byte 1,024"),
        ({"0.tar.gz": tar(TEXTS, "w:gz")}, "is compressed"),
    ],
)
def test_what_cannot_be_read_is_named(files, message, root):
    with pytest.raises(UsageError, match=message):
        opened(write(root, PICTURES | files))


@pytest.mark.parametrize(
    ("form", "setting"),
    [
        ("shards", {"image_column": "x"}),
        ("table", {"first_line": True}),
        ("siblings", {"format": "table"}),
    ],
)
def test_a_setting_of_another_form_is_refused(form, setting, root):
    with pytest.raises(UsageError, match=f"dataset.{next(iter(setting))}"):
        opened(write(root, FORMS[form]), **setting)


def test_patterns_choose_shards(root):
    write(root, {f"s-{n:02}.tar": tar({"x.png": plain(n), "x.txt": f"n{n}"}) for n in range(8, 12)})
    keys = f"root={root}/s-{{08..10}}.tar", f"val_root={root}/*11.tar", "image_size=4"
    data = configured("captioned", *keys).open()
    assert (pairs(data.train), pairs(data.val)) == (
        [(n, f"n{n}") for n in (8, 9, 10)],
        [(11, "n11")],
    )
    refused = {"s-{08..12}.tar": r"s-12\.tar, but", "{0..9999999}": "more than", "s-{0": "brace"}
    for pattern, message in refused.items():
        with pytest.raises(UsageError, match=message):
            opened(root / pattern)
    with pytest.raises(UsageError, match="is a URL"):
        opened("ftp://127.0.0.1/0.tar")


def test_members_are_never_extracted_and_links_never_followed(root, tmp_path, monkeypatch):
    def link(kind, to):
        info = tarfile.TarInfo()
        info.type, info.linkname = kind, to
        return info

    secret = write(tmp_path, {"secret.txt": "secret"}) / "secret.txt"
    members = {
        "../up.png": plain(1),
        "../up.txt": "up",
        "../up.depth.png": plain(9),
        "../._up.png": b"litter",
        f"{tmp_path}/absolute.png": plain(2),
        f"{tmp_path}/absolute.txt": link(tarfile.LNKTYPE, "../up.txt"),
        "out.png": plain(3),
        "out.txt": link(tarfile.SYMTYPE, str(secret)),
    }
    monkeypatch.chdir(write(root, {"0.tar": tar(members)}))
    assert pairs(opened(root, skip_damaged=True).train) == [(1, "up"), (2, "up"), (0, "")]
    assert not list(tmp_path.rglob("*.png"))


@pytest.mark.parametrize("size", [1, 127, 129, 16_384, 40_001])
def test_the_local_shuffle_is_a_permutation_with_random_access(size):
    order = shuffled_locally(np.arange(size), size, 0, 1)
    assert sorted(order) == list(range(size))
    some = np.arange(size)[::-97]
    np.testing.assert_array_equal(shuffled_locally(some, size, 0, 1), order[some])


def test_the_local_shuffle_mixes_shards_and_yet_reads_runs():
    size = 1_000_000
    first, second = (shuffled_locally(np.arange(16_384), size, 0, epoch) for epoch in (0, 1))
    assert (np.diff(np.sort(first)) > 1).sum() <= 128
    assert len(set(first[:256] // 10_000)) > 50
    assert len(np.intersect1d(first, second)) < 2000


def test_shards_train_in_the_local_order(root):
    members = [{f"{n}.png": plain(n), f"{n}.txt": "x"} for n in range(20)]
    write(root, {"0.tar": tar({name: each for pair in members for name, each in pair.items()})})
    batch = TrainBatches(opened(root).train, lambda batch, draws: batch, Share(20), 3, 1)[0]
    expected = shuffled_locally(np.arange(20), 20, 3, "order", 0)
    assert batch["image"][:, 0, 0, 0].tolist() == expected.tolist()


@given(st.lists(st.text("a \né漢🙂", max_size=8)))
def test_captions_survive_their_trip_as_bytes(captions):
    assert decode_captions(encode_captions(captions, 32)) == captions


@given(
    st.dictionaries(
        st.text("aé/ _", min_size=1, max_size=120).map(lambda stem: f"k{stem}k".replace("/", "/k")),
        st.text("ab é", max_size=600).map(lambda text: f"<{text}>"),
        min_size=1,
        max_size=4,
    ),
    st.booleans(),
)
def test_any_shard_gives_its_pairs(tmp_path_factory, captions, text_first):
    members = {}
    for shade, (stem, caption) in enumerate(captions.items()):
        pair = [(f"{stem}.png", plain(shade)), (f"{stem}.txt", caption)]
        members |= dict(pair[::-1] if text_first else pair)
    folder = tmp_path_factory.mktemp("shard")
    data = opened(write(folder / "data", {"0.tar": tar(members)}), cache=str(folder / "cache"))
    assert sorted(pairs(data.train)) == list(enumerate(captions.values()))
