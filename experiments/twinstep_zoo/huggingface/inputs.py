"""Reads the texts that `predict` is given, as arguments or in files."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from twinstep import UsageError, files, terminal
from twinstep_zoo.text.files import TextFile
from twinstep_zoo.text.reading import Reader

Text = TypeVar("Text")
_JSON = (".json", ".jsonl", ".ndjson")
TABLES = (".csv", ".tsv", ".parquet", ".pq", *_JSON)
_LIKE_A_FILE = re.compile(r"\S+\.(txt|md|json|jsonl|ndjson|csv|tsv|parquet|pq|xlsx)", re.IGNORECASE)


def is_file(given: str) -> bool:
    """Tells a file from a text. What can only be meant as a file has to exist."""
    if os.path.isfile(given):  # noqa: PTH113  (a Path refuses a text that is too long for a name)
        return True
    if _LIKE_A_FILE.fullmatch(given):
        raise UsageError(f"{given} does not exist.")
    if "/" in given and os.path.isdir(given):  # noqa: PTH112
        raise UsageError(f"{given} is a folder. Name the files in it.")
    return False


def is_table(given: str) -> bool:
    return is_file(given) and Path(given).suffix.lower() in TABLES


def is_json(given: str) -> bool:
    return is_file(given) and Path(given).suffix.lower() in _JSON


def cells_in_json(file: str, columns: Sequence[str]) -> dict[str, list[str]]:
    """Returns every field of a file's records as a column of text. Each record needs `columns`."""
    path, rows = Path(file), []
    for place, record in Reader(TextFile(path, path.stat().st_size, ""), None).json_records():
        names = list(record)
        for name in columns:
            column = files.Column("", [name])
            if (at := names.index(name) if name in names else column.find(names)) is None:
                raise column.absent(f"{file}, {place},", names)
            if isinstance(record[names[at]], list | dict):
                raise UsageError(f"{file}, {place}, has a list or an object as {name}. Give text.")
            names[at] = name
        rows.append(dict(zip(names, map(_as_cell, record.values()), strict=True)))
    header = dict.fromkeys(name for row in not_empty(rows, file) for name in row)
    return {name: [row.get(name, "") for row in rows] for name in header}


def _as_cell(value: object) -> str:
    if isinstance(value, str):
        return value.strip()
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def texts_in(given: str) -> list[str]:
    """Returns an argument as it is, or the lines of the text file that it names."""
    if not is_file(given):
        if not given.strip():
            raise UsageError("An input is empty.")
        return [given]
    with Path(given).open("rb") as file:
        encoding = files.encoding_of(file)
    if not encoding.startswith(("utf-8", "ascii")):
        terminal.say(f"{given} is read as {encoding}.")
    try:
        text = Path(given).read_text(encoding)
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(f"{given} is not text. Save it as UTF-8, with one input on each line.")
    return not_empty([line.strip() for line in text.split("\n") if line.strip()], given)


def not_empty(texts: Sequence[Text], file: str) -> list[Text]:
    if not texts:
        raise UsageError(f"{file} holds no text.")
    return list(texts)
