"""The files that `predict` takes prompts and texts from."""

import json

import pytest

from twinstep import UsageError
from twinstep_zoo.huggingface.prompts import Prompt, read_prompts
from twinstep_zoo.huggingface.text_classifier import TextClassifier

RECORDS = [{"id": 7, "Text": "a café", "system": "Be brief"}, {"id": None, "Text": "two dogs"}]
LINES = "\n".join(map(json.dumps, RECORDS))
FILES = {
    "a.jsonl": LINES,
    "a.ndjson": LINES,
    "a.json": LINES,
    "b.JSON": json.dumps(RECORDS, indent=1),
}


def cells_in(path):
    return TextClassifier._cells_in(None, str(path), ["text"])


@pytest.mark.parametrize("name", FILES)
def test_json_is_read_as_records_under_each_of_its_suffixes(name, tmp_path):
    (path := tmp_path / name).write_text(FILES[name])
    assert read_prompts([str(path)]) == [Prompt("a café", "Be brief"), Prompt("two dogs")]
    expected = {"id": ["7", ""], "text": ["a café", "two dogs"], "system": ["Be brief", ""]}
    assert cells_in(path) == expected


@pytest.mark.parametrize("content", [None, "[]", "a line", '{"other": "a"}', '{"text": ["a"]}'])
def test_a_json_file_without_texts_is_refused(content, tmp_path):
    path = tmp_path / "a.ndjson"
    if content:
        path.write_text(content)
    for read in (cells_in, lambda path: read_prompts([str(path)])):
        with pytest.raises(UsageError, match=r"a\.ndjson"):
            read(path)
