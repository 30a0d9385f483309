"""Files become packed rows, and every document lands on one side of the split."""

import bz2
import gzip
import json
import lzma
import pickle
import random
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from commands import wait_until
from twinstep import UsageError
from twinstep_zoo.text import corpus, progress, store
from twinstep_zoo.text.dataset import Prose, Text
from twinstep_zoo.text.tokenizer import load_tokenizer

LINES = "".join(f"Zoë’s café served {n} crêpes à côté de l’église.\n" for n in range(40))
TEXTS = [f"This is document {n}." for n in range(60)]
RECORDS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]


def documents(text):
    return text.split("<|end|>")[:-1]


def test_documents_are_packed_with_the_end_token_and_the_last_row_is_padded(write, opened):
    data = opened(write("a.jsonl", [{"text": "abcde"}, {"text": "fghi"}]), 8, val_fraction=0)
    batch, tokenizer = data.train.read(np.arange(2), None), data.train.tokenizer()
    assert (len(data.train), data.val) == (2, None)
    assert tokenizer.batch_decode(batch["input_ids"]) == ["abcde<|end|>fg", "hi" + "<|end|>" * 6]
    assert batch["input_ids"].dtype == batch["labels"].dtype == np.int32
    first, last = batch["input_ids"].tolist()
    assert batch["labels"].tolist() == [[-100, *first[1:]], [-100, *last[1:3], *[-100] * 5]]
    assert data.facts == {
        "vocab_size": len(tokenizer),
        "length": 8,
        "eos_token_id": tokenizer.eos_token_id,
        "chat": False,
        "tokenizer": None,
    }


def test_the_last_row_has_something_to_predict(write, opened, learnt):
    data = opened(write("a.txt", "abcdefgh"), 4, val_fraction=0)
    assert learnt(data.train) == ["abcd", "efg", "h<|end|>"]


def test_one_long_file_gives_its_end_and_loses_nothing(write, opened, text_of):
    text = "".join(f"Line {n} of the book.\n" for n in range(2000))
    data = opened(write("book.txt", text), 500, val_fraction=0.1)
    assert text_of(data.train) + text_of(data.val) == text + "<|end|>"
    assert data.val.selection.tokens == round(0.1 * (len(text) + 1))


def test_copies_of_a_document_stay_on_one_side(write, opened, text_of, monkeypatch):
    monkeypatch.setattr(store, "_CHUNK", 7)
    path = write("a.jsonl", RECORDS * 3)
    data = opened(path, val_fraction=0.2)
    train, val = documents(text_of(data.train)), documents(text_of(data.val))
    assert sorted(train + val) == sorted(TEXTS * 3)
    assert not set(train) & set(val)
    assert len(set(val)) in (12, 13)
    assert documents(text_of(opened(path, val_fraction=0.2, split_seed=1).val)) != val


@pytest.mark.parametrize("seed", range(4))
def test_a_large_file_is_not_held_out_in_the_place_of_a_small_one(write, opened, text_of, seed):
    for name, size in {"a": 900, "b": 900, "c": 100}.items():
        root = write(f"books/{name}.txt", name * size).parent
    assert documents(text_of(opened(root, split_seed=seed).val)) == ["c" * 100]


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "dev.txt", "test.txt"),
        ("Train/test.txt", "validation/a.txt", "test/deep/a.txt"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("data/train-00000-of-00002.txt", "data/val_1.txt", "data/test-00000-of-00001-ab12.txt"),
    ],
)
def test_the_usual_names_are_splits(write, opened, text_of, tmp_path, capsys, names):
    for name, word in zip(names, ("one ", "two ", "three "), strict=True):
        write(f"corpus/{name}", word * 9)
    data = opened(tmp_path / "corpus")
    found = [text_of(each) for each in (data.train, data.val, data.further["test"]())]
    assert found == [word * 9 + "<|end|>" for word in ("one ", "two ", "three ")]
    assert f"train: {names[0]}\nval: {names[1]}\ntest: {names[2]}\n" in capsys.readouterr().out


def test_a_title_is_no_split_and_test_never_stands_in_for_val(write, opened, text_of):
    for name in ("the_test_of_time", "night_train", "emma", "test"):
        root = write(f"books/{name}.txt", f"{name} " * 9).parent
    data = opened(root)
    assert len(documents(text_of(data.train) + text_of(data.val))) == 3
    assert text_of(data.further["test"]()) == "test " * 9 + "<|end|>"
    assert not opened(root, named_splits=False).further


def test_what_is_skipped_is_counted_from_the_cache_too(write, opened, capsys):
    odd = [{"text": None}, {"text": " "}, {"text": "\ud83d"}]
    root = write("corpus/train/a.jsonl", RECORDS + odd).parents[1]
    others = {"train/b.txt": "", "train/c.png": "x", "README.md": "x", "all.txt": "x"}
    for name, content in (others | {"val.jsonl": RECORDS[:2]}).items():
        write(f"corpus/{name}", content)
    for _ in range(2):
        opened(root)
        warnings = capsys.readouterr().err
        for expected in (
            f"Skipped 2 empty record(s). The first is {root}/train/a.jsonl, line 61.",
            "Skipped 1 record(s) with half a Unicode character",
            "Skipped 1 empty file(s)",
            "Skipped 1 file(s) without the suffix of a text file: train/c.png",
            "Skipped 1 file(s) about the data: README.md",
            "Skipped 1 file(s) outside train, val and test: all.txt",
            "2 document(s) of val are in the training files too",
        ):
            assert expected in warnings


def test_patterns_choose_the_files(write, opened, text_of):
    write("code/notes.txt", "not this")
    root = write("code/deep/a.py", "print('this one, and only this')").parents[1]
    data = opened(root, files=("*.py",), val_fraction=0)
    assert text_of(data.train) == "print('this one, and only this')<|end|>"


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("crlf.txt", LINES.replace("\n", "\r\n"), {}),
        ("bom.txt", LINES.encode("utf-8-sig"), {}),
        ("wide.txt", LINES.replace("\n", "\r\n").encode("utf-16"), {}),
        ("told.txt", ("\ufeff" + LINES).encode("utf-16-be"), {"encoding": "utf-16-be"}),
        ("western.txt", LINES.encode("cp1252"), {}),
        ("mac.txt", LINES.encode("mac-roman"), {"encoding": "mac-roman"}),
        ("a.TXT.GZ", gzip.compress(LINES.encode("utf-16")), {}),
        ("a.bz2", bz2.compress(LINES.encode()), {}),
        ("a.txt.xz", lzma.compress(LINES.encode()), {}),
        ("a.txt.zst", pa.compress(LINES.encode(), "zstd", asbytes=True), {}),
        ("a.jsonl", [{"Text": LINES}], {}),
        ("a.jsonl", [{"text": "no", "body": LINES}], {"column": "body"}),
        ("a.JSON", json.dumps([{"content": LINES}], indent=1).encode("utf-8-sig"), {}),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_any_form_of_a_text_gives_the_same_tokens(write, opened, name, content, settings):
    expected = opened(write("clean.txt", LINES)).fingerprint
    assert opened(write(name, content), **settings).fingerprint == expected


def test_a_guessed_encoding_is_reported(write, opened, capsys):
    opened(write("clean.txt", LINES))
    assert not capsys.readouterr().err
    opened(write("western.txt", LINES.encode("cp1252")))
    assert re.search(r"not UTF-8: \S+western.txt.*dataset.encoding", capsys.readouterr().err)


def test_parquet_gives_what_json_lines_gives(write, opened, tmp_path, monkeypatch):
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "a.parquet", row_group_size=25)
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "pyarrow", None)
        with pytest.raises(UsageError, match=r"extra tables.*pip install 'pyarrow>="):
            opened(tmp_path / "a.parquet")
    expected = opened(write("a.jsonl", RECORDS)).fingerprint
    assert opened(tmp_path / "a.parquet").fingerprint == expected
    with pytest.raises(UsageError, match=r"a.parquet has no field body, only: id, text"):
        opened(tmp_path / "a.parquet", column="body")


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n', {}, "a.jsonl, line 3, is not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n{"text": }]', {}, "a.json, line 3, is not valid JSON"),
        ("a.jsonl", [{"body": "a"}], {}, "line 1, has no field text.*only: body.*dataset.column"),
        ("a.jsonl", [{"text": "a"}, {"txt": "b"}], {}, "line 2, has no field text, only: txt"),
        ("a.jsonl", [{"text": 3}], {}, "line 1, has 3 in its field text"),
        ("a.jsonl", ["a"], {}, "line 1, is no JSON object"),
        ("a.jsonl", [{"text": ""}], {}, "no usable text"),
        ("a.txt", random.Random(0).randbytes(4000), {}, "a.txt is not text"),
        ("a.txt", b"caf\xe9 au lait", {"encoding": "utf-8"}, "not all UTF-8.*dataset.encoding"),
        ("a.txt.gz", gzip.compress(LINES.encode())[:-30], {}, "damaged or cut short"),
        ("a.parquet", "text", {}, "not a whole Parquet file"),
        ("a.csv", "text\nhello", {}, "is a table"),
        ("a.txt", "short", {}, "gives 4 token.*less than one row of dataset.length=16"),
        ("a.txt", LINES, {"column": "text"}, "dataset.column has no effect"),
        ("a.txt", LINES, {"files": ("*",)}, "dataset.files has no effect"),
        ("a.txt", LINES, {"encoding": "klingon"}, "encoding=klingon is unknown"),
        ("folder/.hidden", "a", {}, "is an empty folder"),
        ("folder/a.png", "a", {}, "has no text files.*a.png.*dataset.files"),
        ("folder/test.txt", LINES, {}, "only held-out files.*dataset.named_splits"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_bad_input_is_named(write, opened, name, content, settings, message):
    path = write(name, content)
    with pytest.raises(UsageError, match=message):
        opened(path.parent if "/" in name else path, **settings)


def test_val_fraction_is_refused_beside_a_held_out_file(write, opened):
    write("corpus/train.txt", LINES)
    with pytest.raises(UsageError, match=r"dataset\.val_fraction has no effect"):
        opened(write("corpus/val.txt", "held out").parent, val_fraction=0.2)


def test_only_a_change_of_text_tokenises_again(write, opened, tmp_path, capsys):
    def opening(root, **settings):
        return opened(root, **settings).fingerprint, "Tokenising" in capsys.readouterr().out

    first, built = opening(write("here/a.jsonl", RECORDS).parent)
    assert built
    moved = shutil.move(tmp_path / "here", tmp_path / "there")
    assert opening(moved) == (first, False)
    for settings in ({"length": 32}, {"val_fraction": 0.3}):
        fingerprint, built = opening(moved, **settings)
        assert fingerprint != first and not built
    write("there/a.jsonl", (moved / "a.jsonl").read_text().replace("t 7.", "t 8."))
    fingerprint, built = opening(moved)
    assert fingerprint != first and built


def test_an_interrupted_or_damaged_cache_is_built_again(write, opened, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    path = write("a.jsonl", RECORDS)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(corpus._Texts, "position", interrupt)
        opened(path)
    assert not list(tmp_path.glob("cache/tokens/**/*.npy"))
    tokens = opened(path).train.tokens.path
    whole = tokens.read_bytes()
    tokens.write_bytes(whole[:-10])
    assert opened(path).train.tokens.path.read_bytes() == whole


def test_a_process_that_waits_shows_the_progress_and_builds_nothing(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LOOKS", 0.01)
    shown, waited = progress.Progress("Tokenising", 10, tmp_path), []

    def build(new_column):
        with shown.working() as advance:
            advance(1234, 5)
            waited.append(pool.submit(store.cached, tmp_path, None, shown.waiting))
            wait_until(lambda: "in another process" in capsys.readouterr().out, timeout=30)
        return {"built": True}

    with ThreadPoolExecutor(1) as pool:
        assert store.cached(tmp_path, build) == waited[0].result()
    assert capsys.readouterr().out.count("1,234 tokens in") == 2


def test_a_length_past_the_context_is_refused_before_tokenising(write, opened, capsys):
    model = write("model/config.json", '{"n_positions": 8}').parent
    load_tokenizer(None).save_pretrained(model)
    with pytest.raises(UsageError, match=r"dataset.length=16 is past the model's context of 8"):
        opened(write("a.txt", LINES), tokenizer=str(model))
    assert "Tokenising" not in capsys.readouterr().out


def test_a_source_travels_to_workers_as_paths(write, tmp_path):
    source = Text(root=str(write("a.txt", LINES * 20)), cache=str(tmp_path)).open().train
    expected = source.read(np.array([3, 1]), None)
    pickled = pickle.dumps(source)
    assert len(pickled) < 2000
    np.testing.assert_equal(pickle.loads(pickled).read(np.array([3, 1]), None), expected)


def test_a_root_takes_the_place_of_the_built_in_prose(write, opened, tmp_path):
    path = write("a.txt", LINES)
    data = Prose(root=str(path), length=16, cache=str(tmp_path / "cache")).open()
    assert data.fingerprint == opened(path).fingerprint


def test_the_built_in_prose_is_the_same_everywhere():
    data = Prose(length=128).open()
    assert (data.train.selection.tokens, data.val.selection.tokens) == (538_839, 28_360)
    assert data.fingerprint == "af29006792073800"
