"""Reads the texts that `predict` is given, as arguments or in files."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from twinstep import UsageError, files, terminal

Text = TypeVar("Text")
TABLES = (".csv", ".tsv", ".jsonl", ".parquet")
_LIKE_A_FILE = re.compile(r"\S+\.(txt|md|json|jsonl|csv|tsv|parquet|xlsx)", re.IGNORECASE)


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
