"""No picture is both trained on and held out, and a run of format 1 keeps its split."""

import io
import json
import shutil

import numpy as np
import pytest

from pictures import encoded, plain, shades, tar, write
from twinstep.config.composer import Composer
from twinstep.data.images import leaks
from twinstep.data.images.captioned.dataset import Captioned
from twinstep.data.images.folder import ImageFolder
from twinstep.data.images.huggingface import HuggingFace
from twinstep.data.images.splits import hold_out
from twinstep.data.released import format_1_rules
from twinstep.experiment.stages import Experiment
from twinstep.files import encoding_of
from twinstep_zoo.infinity.records import Records

PICTURES = {f"{n}.png": plain(n) for n in range(20)}
THRICE = [(k, n) for k in range(3) for n in range(20)]


def lines(records):
    return "".join(json.dumps(each) + "\n" for each in records)


def table(root):
    rows = "".join(f"{['', './', 'x/../'][k]}{n}.png,wording {k}\n" for k, n in THRICE)
    write(root, PICTURES | {"c.csv": "image,caption\n" + rows, "x/.keep": ""})
    return Captioned


def lists_of_captions(root):
    rows = lines({"image": name, "caption": ["a", "b", "c"]} for name in PICTURES)
    write(root, PICTURES | {"c.jsonl": rows})
    return Captioned


def records(root):
    rows = lines({"image_path": f"{n}.png", "long_caption": "a", "h_div_w": 1} for _, n in THRICE)
    write(root, PICTURES | {"1.000_60.jsonl": rows})
    return Records


def shards(root):
    kinds = {f"{k}_{n}": {"png": plain(n), "txt": f"wording {k}"} for k, n in THRICE}
    members = {f"{key}.{kind}": x for key, each in kinds.items() for kind, x in each.items()}
    write(root, {"0.tar": tar(members)})
    return Captioned


def links(root):
    write(root, PICTURES)
    for name in PICTURES:
        (root / f"soft {name}").symlink_to(name)
        (root / f"hard {name}").hardlink_to(root / name)
    return ImageFolder


def hub(root):
    datasets = pytest.importorskip("datasets")
    cells = [{"bytes": encoded(plain(n)), "path": None} for _, n in THRICE]
    columns = datasets.Dataset.from_dict({"image": cells, "caption": ["a"] * len(cells)})
    columns.cast_column("image", datasets.Image()).save_to_disk(root)
    return HuggingFace


@pytest.mark.parametrize("make", [table, lists_of_captions, records, shards, links, hub])
def test_all_examples_of_a_picture_are_in_one_split(make, root, capsys):
    dataset = make(root)(root=str(root), image_size=4)
    data = dataset.open()
    train, val = shades(data.train), shades(data.val)
    assert (len(set(val)), len(val), len(train)) == (2, 6, 54)
    assert not set(train) & set(val)
    assert "Warning" not in capsys.readouterr().err

    with format_1_rules():
        old = dataset.open()
    by_row = hold_out(old.further["all"]().split, 0.1, 0)[1]
    assert old.val.split.rows.tolist() == by_row.rows.tolist()
    assert old.fingerprint != data.fingerprint
    leaked = len(set(shades(old.val)) & set(shades(old.train)))
    assert f"keeps the split that it began with, in which {leaked} of" in capsys.readouterr().err


def test_the_split_survives_a_copy(root, tmp_path):
    first = table(root)(root=str(root), image_size=4).open()
    second = Captioned(root=str(shutil.copytree(root, tmp_path / "copy")), image_size=4).open()
    assert (second.fingerprint, shades(second.val)) == (first.fingerprint, shades(first.val))


def test_without_repeats_the_split_is_that_of_format_1(root, capsys):
    dataset = ImageFolder(root=str(write(root, PICTURES)), image_size=4)
    with format_1_rules():
        old = dataset.open()
    new = dataset.open()
    assert (new.fingerprint, new.facts, shades(new.val)) == (
        old.fingerprint,
        old.facts,
        shades(old.val),
    )
    assert not capsys.readouterr().err


def test_an_experiment_opens_its_data_by_its_format(root):
    table(root)
    words = ["+experiment=mae_resnet", "dataset=captioned", f"dataset.root='{root}'"]
    config = Composer().config([*words, "dataset.image_size=4"])
    old, new = (Experiment(config, format_version=n).raw_data for n in (1, 2))
    assert [np.isin(shades(d.val), shades(d.train)).all() for d in (old, new)] == [True, False]


def test_given_splits_that_share_pictures_are_named(root, capsys):
    parts = {"train": range(10), "dev": range(8, 12), "test": range(1)}
    rows = {
        f"{s}.jsonl": lines({"image": f"{n}.png", "text": "a"} for n in x) for s, x in parts.items()
    }
    data = Captioned(root=str(write(root, PICTURES | rows)), image_size=4).open()
    assert "2 of 4 held-out pictures are also trained on, such as" in capsys.readouterr().err
    data.further["test"]()
    assert "1 of 1 held-out pictures" in capsys.readouterr().err


def test_a_set_too_large_to_compare_says_so(root, capsys, monkeypatch):
    monkeypatch.setattr(leaks, "MOST_COMPARED", 59)
    assert len(shards(root)(root=str(root), image_size=4).open().val) == 6
    assert "60 examples are more than the 59 that are searched" in capsys.readouterr().err


def test_a_file_name_that_is_not_utf8_can_be_compared(root):
    write(root, {"a/0\udce9.png": plain(1), "a/1.png": plain(2)})
    assert len(ImageFolder(root=str(root), image_size=4).open().val) == 1


def test_a_run_of_format_1_reads_any_eight_bit_text_as_it_did():
    with format_1_rules():
        for text in ("un été à Paris", "a £5 note", "crème brûlée on a plate"):
            assert encoding_of(io.BytesIO(text.encode("cp1252"))) == "cp1252"
        assert encoding_of(io.BytesIO("été".encode("utf-16"))) == "utf-16"
        assert encoding_of(io.BytesIO("été".encode())) == "utf-8-sig"
