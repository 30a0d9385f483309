import json

import numpy as np
import pytest

from twinstep_zoo.text.dataset import Text


@pytest.fixture
def write(tmp_path):
    """Writes text, bytes, or a list of records as JSON Lines, and returns the path."""

    def call(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return call


@pytest.fixture
def opened(tmp_path):
    def call(root, length=16, **settings):
        return Text(root=str(root), length=length, cache=str(tmp_path / "cache"), **settings).open()

    return call


@pytest.fixture
def learnt():
    """Returns the text of each row's labels, and of a document's row's first token."""

    def call(source):
        batch, tokenizer = source.read(np.arange(len(source)), None), source.tokenizer()
        labels = batch["labels"]
        if not source.answers:
            labels[:, 0] = batch["input_ids"][:, 0]
        return [tokenizer.decode(row[row != -100]) for row in labels]

    return call


@pytest.fixture
def text_of(learnt):
    """Returns the text of all labels, for ASCII."""
    return lambda source: "".join(learnt(source))
