"""A chat's row holds what its template prints, and its labels only the answers."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from twinstep import UsageError
from twinstep_zoo.text import dataset
from twinstep_zoo.text.tokenizer import load_tokenizer


def chat(*contents):
    roles = ("user", "assistant") * len(contents)
    return {"messages": [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]}


def each_turn(body, prompt="<|assistant|>", after=""):
    loop = "{% for m in messages %}" + body + "{% endfor %}"
    return loop + "{% if add_generation_prompt %}" + prompt + "{% else %}" + after + "{% endif %}"


TURN = "<|{{ m.role }}|>{{ m.content }}<|end|>"


@pytest.fixture
def row(write, opened, learnt):
    """Returns the text of one record's row without its padding, and that of its labels."""

    def call(record, template=None, **settings):
        if template:
            settings["chat_template"] = str(write("template.jinja", template))
        data = call.data = opened(write("a.jsonl", [record]), 256, val_fraction=0, **settings)
        ids = data.train.read(np.array([0]), None)["input_ids"][0]
        tokenizer = data.train.tokenizer()
        return tokenizer.decode(ids[: data.train.selection.tokens]), learnt(data.train)[0]

    return call


@pytest.fixture
def without_template(monkeypatch):
    tokenizer = load_tokenizer(None)
    tokenizer.chat_template = None
    monkeypatch.setattr(dataset, "load_tokenizer", lambda *_: tokenizer)


@pytest.mark.parametrize(
    ("record", "settings"),
    [
        (chat("Add\n\n1 2", "3") | {"text": "not this"}, {}),
        (chat([{"type": "text", "text": "Add\n\n1 2"}], "3"), {}),
        (
            {
                "conversations": [
                    {"from": "human", "value": "Add\n\n1 2"},
                    {"from": "gpt", "value": "3"},
                ]
            },
            {},
        ),
        ({"prompt": "Add\n\n1 2", "completion": "3"}, {}),
        ({"instruction": "Add", "input": "1 2", "output": "3"}, {}),
        ({"instruction": "Add\n\n1 2", "input": "", "output": "3"}, {}),
        ({"q": "Add\n\n1 2", "a": "3"}, {"column": ("q", "a")}),
    ],
)
def test_each_form_of_a_chat_gives_the_same_row(row, record, settings):
    expected = "<|user|>Add\n\n1 2<|end|><|assistant|>3<|end|>", "3<|end|>"
    assert row(record, **settings) == expected
    assert row.data.facts["chat"] is True


@pytest.mark.parametrize(
    ("template", "answers"),
    [
        (each_turn(TURN + " "), " yes <|end|>no<|end|>"),
        (each_turn(TURN.replace("content", "content | trim")), "yes<|end|>no<|end|>"),
        (each_turn(TURN, after="\n<|system|>"), " yes <|end|>no<|end|>"),
        (each_turn("{{ m.role }}: {{ m.content }}##", ""), " yes ##no##"),
        (each_turn("{{ m.role }}: {{ m.content }};", "", "<|end|>"), " yes ;no;<|end|>"),
        (each_turn(TURN, "<|assistant|><think>"), " yes <|end|>no<|end|>"),
        (
            each_turn(
                TURN.replace("{{ m.c", "{{ '<think/>' if loop.last and m.role != 'user' }}{{ m.c")
            ),
            " yes <|end|><think/>no<|end|>",
        ),
    ],
    ids=["spaced", "trims", "trailer", "text", "last end", "other prompt", "last thinks"],
)
def test_answers_are_found_in_a_template_without_marks(row, template, answers):
    # The questions repeat the answers, which a search for the content would find first.
    record = chat("yes or no", " yes ", "no", "no")
    text, labels = row(record, template)
    assert text == row.data.train.tokenizer().apply_chat_template(
        record["messages"], tokenize=False
    )
    assert labels == answers


def test_the_labels_are_those_that_transformers_finds_with_marks(row):
    marked = (
        "<|{{ m.role }}|>{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>"
        "{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}"
    )
    record = chat("Où?", "Là-bas 👍", "Sûr?", "Oui.")
    row(record, each_turn(marked))
    source = row.data.train
    theirs = source.tokenizer().apply_chat_template(
        record["messages"], return_dict=True, return_assistant_tokens_mask=True
    )
    labels = np.where(theirs["assistant_masks"], theirs["input_ids"], -100).tolist()
    found = source.read(np.array([0]), None)["labels"][0].tolist()
    assert found == labels + [-100] * (256 - len(labels))


def test_a_template_that_prints_the_date_gives_the_same_tokens_every_day(row):
    text, _ = row(chat("a", "b"), "{{ strftime_now('%d %b %Y') }}" + each_turn(TURN))
    assert text.startswith("01 Jan 2025<|user|>")


def test_tools_and_their_calls_reach_the_template(row):
    record = chat("Time?", None) | {"tools": [{"name": "clock"}], "system": "Be brief."}
    record["messages"][1]["tool_calls"] = [{"name": "clock"}]
    calls = "{% for call in m.tool_calls %}{{ call.name }}(){% endfor %}<|end|>"
    template = "{{ tools[0].name if tools }}" + each_turn(TURN.replace("<|end|>", calls))
    text, labels = row(record, template)
    assert text.startswith("clock<|system|>Be brief.") and labels == "clock()<|end|>"
    with pytest.raises(UsageError, match="message 3, that the chat template leaves out"):
        row(record)


def test_answers_within_a_prompt_are_not_learnt(row):
    messages = chat("a", "b", "c", "d")["messages"]
    assert row({"prompt": messages[:3], "completion": messages[3:]})[1] == "d<|end|>"


def test_a_prompt_and_its_completion_need_no_template(row, without_template):
    assert row({"prompt": "1+1=", "completion": "2"}) == ("1+1=2<|end|>", "2<|end|>")
    assert row.data.facts["chat"] is False
    assert row({"instruction": "Add", "input": "1 2", "output": "3"})[0] == "Add\n\n1 2\n\n3<|end|>"
    with pytest.raises(UsageError, match=r"line 1, is a chat.*dataset\.chat_template="):
        row(chat("a", "b"))


def test_long_chats_are_cut_or_skipped_and_counted(write, opened, learnt, capsys):
    records = [chat("a", "b"), chat("a", "b" * 30), chat("a" * 13, "c"), chat("a"), chat("a", " ")]
    path = write("a.jsonl", records)
    assert learnt(opened(path, val_fraction=0).train) == ["b<|end|>", "b" * 12]
    warnings = capsys.readouterr().err
    assert "Cut 1 chat(s)" in warnings and "Skipped 2 chat(s) without an answer" in warnings
    assert re.search(r"Skipped 1 chat.* no answer within dataset.length=16", warnings)
    assert learnt(opened(path, 17, val_fraction=0).train)[2] == "c"
    assert "Tokenising" not in capsys.readouterr().out
    with pytest.raises(UsageError, match=r"within dataset.length=4. The shortest prompt has 4"):
        opened(path, 4)


def test_chats_in_parquet_are_split_whole(opened, learnt, tmp_path):
    records = [chat("Say", str(n)) for n in range(40)] * 2
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    data = opened(tmp_path / "a.parquet", val_fraction=0.1)
    train, val = learnt(data.train), learnt(data.val)
    assert (len(train), len(val)) == (72, 8) and not set(train) & set(val)


@pytest.mark.parametrize(
    ("record", "template", "message"),
    [
        ({"messages": ["hi"]}, None, "line 1, has 'hi' in the place of a message"),
        ({"messages": [{"role": "robot", "content": "a"}]}, None, "unknown role 'robot'"),
        ({"messages": [{"role": "user", "text": "a"}]}, None, "without content, only: role, text"),
        (chat("a", [{"type": "image"}]), None, "content is not text"),
        (chat("a", "b"), "{% for %}", "not valid Jinja in its line 1"),
        (chat("a", "b"), "{{ raise_exception('No.') }}", "line 1, is refused by .*: No."),
        (chat("a", "b"), "{{ messages[0].content }}", "that the chat template leaves out"),
        ({"text": "a document"}, each_turn(TURN), "dataset.chat_template has no effect"),
    ],
)
def test_a_bad_chat_or_template_is_named(row, record, template, message):
    with pytest.raises(UsageError, match=message):
        row(record, template)


def test_chats_and_documents_do_not_mix(write, opened):
    with pytest.raises(UsageError, match="only one distinct chat"):
        opened(root := write("mixed/a.jsonl", [chat("a", "b")] * 2).parent)
    write("mixed/b.txt", "a document")
    with pytest.raises(UsageError, match=r"b\.txt is a document, but chats came before it"):
        opened(root)


def test_a_weight_of_zero_and_a_history_are_read_and_not_learnt(write, opened, learnt):
    turns = [("user", "a", 1), ("assistant", "BAD", 0), ("user", "b", 1), ("assistant", "GOOD", 1)]
    weighted = {
        "messages": [dict(zip(("role", "content", "weight"), t, strict=True)) for t in turns]
    }
    with_history = {"instruction": "b", "output": "GOOD", "history": [["a", "BAD"]]}
    for number, record in enumerate([weighted, with_history]):
        rows = opened(write(f"{number}.jsonl", [record]), 32, val_fraction=0).train
        assert learnt(rows) == ["GOOD<|end|>"]
        assert "BAD" in rows.tokenizer().decode(rows.read([0], None)["input_ids"][0])


def test_tools_may_be_json_in_a_text(write, opened):
    template = write(
        "t.jinja", "{{ tools[0].name if tools }}{% for m in messages %}{{ m.content }}.{% endfor %}"
    )
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    file = write("a.jsonl", [{"messages": turns, "tools": '[{"name": "add"}]'}])
    rows = opened(file, val_fraction=0, chat_template=str(template)).train
    assert rows.tokenizer().decode(rows.read([0], None)["input_ids"][0]).startswith("adda.b.")
