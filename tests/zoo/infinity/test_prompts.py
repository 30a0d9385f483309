"""Files of prompts for `predict`, and the pictures that they give."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from twinstep import UsageError
from twinstep_zoo.infinity import Infinity
from twinstep_zoo.infinity.prompts import read_prompts
from twinstep_zoo.infinity.settings import Sampling

PROMPTS = ["a café, at night", "two dogs"]
LINES = "".join(json.dumps({"tag": "x", "prompt": each}) + "\n" for each in PROMPTS)


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "encoding", "lines"),
    [
        ("a.txt", "a café, at night\ntwo dogs", "utf-8", [1, 2]),
        ("a.TXT", "a café, at night \r\n \r\ntwo dogs\t\r\n", "utf-8-sig", [1, 3]),
        ("a.txt", "a café, at night\r\ntwo\xa0dogs\r\n", "utf-16", [1, 2]),
        ("a.jsonl", LINES, "utf-8", [1, 2]),
        ("a.json", json.dumps(PROMPTS), "utf-8", [1, 2]),
        ("a.json", json.dumps({each: {"prompt": each} for each in PROMPTS}), "utf-8", [1, 2]),
        ("a.csv", 'Prompts,Category\n"a café, at night",x\ntwo dogs,y\n', "utf-8", [2, 3]),
        ("a.tsv", "Prompt\tNote\na café, at night\t\ntwo dogs\t\n", "utf-8", [2, 3]),
    ],
)
def test_each_kind_of_file_gives_its_prompts(name, content, encoding, lines, tmp_path):
    (tmp_path / name).write_bytes(content.encode(encoding))
    found = read_prompts([name])
    assert [(each.text, each.line) for each in found] == list(zip(PROMPTS, lines, strict=True))


def test_anything_else_stays_a_prompt(tmp_path, capsys):
    (tmp_path / "apple").write_text("a pear")
    words = ["apple", "a sign that says notes.txt", "long " * 100, " red/green "]
    assert [each.text for each in read_prompts(words)] == words
    warned = capsys.readouterr().err
    assert "apple is taken as a prompt" in warned and "THERE IS NO FILE a sign" in warned


def predict(tmp_path, *inputs):
    """Stands in for the twin with pictures that show their random draws."""

    def call(method, batch):
        return {"image": np.tile(batch["uniform"][:, :1, None, :3], (1, 16, 16, 1))}

    model = Infinity(text_encoder="builtin", text_length=5, sampling=Sampling(count=2))
    predictor = SimpleNamespace(facts={"image_size": [16, 16]}, seed=0, writes=True, call=call)
    model.predict(predictor, inputs, tmp_path / "out")


def test_the_index_matches_each_picture_to_its_prompt(tmp_path):
    (tmp_path / "a.txt").write_text("a cat\n\na dog\n")
    predict(tmp_path, "a.txt", "a cow")
    index = tmp_path / "out/pictures.jsonl"
    rows = [json.loads(line) for line in index.read_text().splitlines()]
    assert [(each["file_name"], each["prompt"], each["line"]) for each in rows[1::2]] == [
        ("001-002.png", "a cat", 1),
        ("002-002.png", "a dog", 3),
        ("003-002.png", "a cow", None),
    ]
    with pytest.raises(UsageError, match="would overwrite the input"):
        predict(tmp_path, "out/pictures.jsonl")
    dog = np.asarray(Image.open(tmp_path / "out/002-002.png"))
    predict(tmp_path, "a dog")
    np.testing.assert_array_equal(Image.open(tmp_path / "out/001-002.png"), dog)
    assert not index.exists()
    index.write_text("the user's own")
    predict(tmp_path, "a dog")
    with pytest.raises(UsageError, match="not written by `predict`"):
        predict(tmp_path, "a.txt")
    assert index.read_text() == "the user's own"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "a\nb c d e f g", r"a\.txt, line 2: The prompt .* has 6 tokens"),
        ("a.txt", "\n \n", "holds no prompts"),
        ("a.txt", "\x89PNG\0\0\0\r", "is not text"),
        ("a.csv", "id,prompt\n1,a\n2,", r"a\.csv, line 3: A prompt is empty"),
        ("a.csv", "id,name\n1,a", "has no column prompt"),
        ("a.jsonl", '{"prompt": "a"}\n{"tag": "b"}', "line 2, needs a prompt as text"),
    ],
)
def test_a_bad_file_is_named_with_its_place_before_anything_is_written(
    name, content, message, tmp_path
):
    (tmp_path / name).write_text(content)
    with pytest.raises(UsageError, match=message):
        predict(tmp_path, name)
    assert not (tmp_path / "out").exists()
