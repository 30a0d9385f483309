"""Reads the prompts that `predict` is given, as text or in files."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twinstep import UsageError, terminal
from twinstep.errors import listing
from twinstep.files import Column, encoding_of, read_table

MOST_BYTES = 2**28
_TEXT, _TABLES = ".txt", (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_COLUMN = Column("", ("prompt", "prompts", "caption", "long_caption", "text"))


@dataclass(frozen=True)
class Prompt:
    text: str
    file: str | None = None
    line: int | None = None
    """Holds the line in `file`, or the entry's number if that is one JSON document."""

    @property
    def place(self) -> str:
        """Returns what a message about this prompt begins with."""
        return f"{self.file}, line {self.line}: " if self.file else ""


def read_prompts(inputs: Sequence[str]) -> list[Prompt]:
    """Replaces each input that names a text file or a table by the prompts in it."""
    prompts = []
    for word in inputs:
        has_suffix, is_file = word.lower().endswith((_TEXT, *_TABLES)), os.path.isfile(word)  # noqa: PTH113
        if has_suffix and is_file:
            prompts += _of_file(word)
            continue
        if is_file or ("/" in word and os.path.isdir(word)):  # noqa: PTH112
            kinds = listing((_TEXT, *_TABLES))
            terminal.warn(
                f"{word} is taken as a prompt. A file of prompts ends in one of: {kinds}."
            )
        elif has_suffix:
            terminal.warn(f"THERE IS NO FILE {word}, so that name is taken as a prompt.")
        prompts.append(Prompt(word))
    return prompts


def _of_file(name: str) -> list[Prompt]:
    path = Path(name)
    if (size := path.stat().st_size) > MOST_BYTES:
        raise UsageError(f"{name} has {size:,} bytes, above the limit of {MOST_BYTES:,}. Split it.")
    rows = _lines(path) if name.lower().endswith(_TEXT) else _cells(path)
    if not (prompts := [Prompt(_cleaned(text), name, line) for line, text in rows]):
        raise UsageError(f"{name} holds no prompts.")
    terminal.say(f"{terminal.pasteable(name)} has {len(prompts):,} prompt(s).")
    return prompts


def _cleaned(text: str) -> str:
    """Removes what a file's reader cannot see, as training does from captions."""
    return text.replace("\N{NO-BREAK SPACE}", " ").replace("\0", "").strip()


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open("rb") as file:
            encoding = encoding_of(file)
        text = path.read_text(encoding)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    if not encoding.startswith("utf"):
        terminal.warn(f"{path} is read as {encoding}. If that is wrong, save it as UTF-8.")
    lines = enumerate(text.replace("\ufeff", "").split("\n"), 1)
    return ((number, line) for number, line in lines if line.strip())


def _cells(path: Path) -> Iterator[tuple[int, str]]:
    for line, (value,) in read_table(path, [_COLUMN], records_in=_records):
        if not isinstance(value, str):
            raise UsageError(f"{path}, line {line}, needs a prompt as text, not {value!r:.60}.")
        yield line, value


def _records(document: Any) -> Iterable[Any] | None:
    """Takes a list of bare prompts, and a mapping from ids to records."""
    if isinstance(document, list):
        return [{"prompt": each} if isinstance(each, str) else each for each in document]
    if isinstance(document, Mapping) and all(isinstance(e, Mapping) for e in document.values()):
        return document.values()
    return None
