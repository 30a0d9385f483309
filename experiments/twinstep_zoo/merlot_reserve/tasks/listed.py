"""Indexes a JSON Lines file of questions, once the files that they need have been checked."""

import functools
import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from twinstep import UsageError, terminal
from twinstep.caching import Index, IndexBuilder, IndexContents, TextsWriter, indexed
from twinstep.files import Column, read_table
from twinstep.images import Damaged
from twinstep.settings import as_number
from twinstep_zoo.merlot_reserve.data.remarks import Account
from twinstep_zoo.merlot_reserve.tasks.questions import Q, Reading, Split
from twinstep_zoo.merlot_reserve.tasks.vocabulary import Vocabulary

LAYOUT = 1
"""Versions what is cached. Raise it when a change makes questions come out differently."""
_MOST_NAMED = 20

Row = dict[str, Any]
"""Holds a question as JSON, with at least its `id` and its `line`."""
Prepared = dict[str, Any]
"""Holds the `rows` about one picture or clip, its `problems` by line, and any `remarks`."""


@dataclass
class Listed(Split[Q]):
    path: Path
    root: Path
    """Names the folder below which the pictures or the clips lie."""
    reading: Reading

    fields: ClassVar[tuple[str, ...]]
    label_fields: ClassVar[tuple[str, ...]]

    @abstractmethod
    def _checked(self, values: Row) -> tuple[str, Row]:
        """Returns what a line is about, and its row. It raises `Damaged` for a malformed one."""

    @abstractmethod
    def _prepared(self, about: dict[str, list[str]], builder: IndexBuilder) -> Iterable[Prepared]:
        """Prepares the rows about each picture or clip, which it is given as JSON."""

    @abstractmethod
    def _question(self, row: Row, vocabulary: Vocabulary) -> Q: ...

    @functools.cached_property
    def index(self) -> Index:
        settings = LAYOUT, type(self).__name__, str(self.root.absolute()), repr(self.reading)
        index = indexed(self.reading.cache, self.path, self._build, *settings, task="Preparing")
        if left_out := index.notes["left_out"]:
            terminal.warn(left_out)
        Account(index.notes["account"]).report(self.root)
        return index

    def __len__(self) -> int:
        return len(self.index.columns["order"].array)

    @property
    def digest(self) -> str:
        return self.index.digest

    def row(self, number: int) -> Row:
        return dict(json.loads(self.index.texts("rows")[self.index.columns["order"].array[number]]))

    def place(self, number: int) -> str:
        return f"{self.path}, line {self.row(number)['line']},"

    def question(self, number: int, vocabulary: Vocabulary) -> Q:
        try:
            return self._question(self.row(number), vocabulary)
        except Damaged as error:
            raise UsageError(f"{self.place(number)} {error}.") from None

    def has_labels(self) -> bool:
        first = next(
            read_table(self.path, _columns(self.label_fields), self.reading.encoding), None
        )
        return first is not None and None not in first[1]

    def _build(self, builder: IndexBuilder) -> IndexContents:
        builder.watch(self.path)
        # Rows are kept as text, since as objects VCR's would take gigabytes.
        about: dict[str, list[str]] = {}
        for subject, row in self._lines():
            about.setdefault(subject, []).append(json.dumps(row))
        rows, account = TextsWriter(), Account()
        lines: list[int] = []
        problems: list[tuple[int, str]] = []
        for prepared in self._prepared(about, builder):
            problems += map(tuple, prepared["problems"])
            if "remarks" in prepared:
                account.add(prepared["remarks"])
            for text in prepared["rows"]:
                rows.append(text)
                lines.append((row := json.loads(text))["line"])
                builder.digest(row | {"line": None, "files": None})
        if problems and not (self.reading.skip_damaged and lines):
            may_skip = self.reading.labelled and bool(lines)
            way_out = ", or add dataset.skip_damaged=true to leave them out" * may_skip
            raise UsageError(f"{self._named(problems, 'cannot be used')}\nMend them{way_out}.")
        builder.digest((order := np.argsort(lines)).tolist())
        left_out = self._named(problems, "are left out") if problems else None
        notes = {"left_out": left_out, "account": account.notes}
        return rows.columns("rows") | {"order": order}, notes

    def _lines(self) -> Iterator[tuple[str, Row]]:
        names = self.fields + self.label_fields * self.reading.labelled
        seen: dict[str, int] = {}
        for line, values in read_table(self.path, _columns(names), self.reading.encoding):
            try:
                subject, row = self._checked(dict(zip(names, values, strict=True)))
            except Damaged as error:
                raise UsageError(f"{self.path}, line {line}, {error}.") from None
            if (first := seen.setdefault(row["id"], line)) != line:
                raise UsageError(
                    f"{self.path}, line {line}, has the id {row['id']}, as line {first} does. "
                    "Give each question its own."
                )
            yield subject, row | {"line": line}
        if not seen:
            raise UsageError(f"{self.path} holds no question.")

    def _named(self, problems: list[tuple[int, str]], outcome: str) -> str:
        lines = [f"{len(problems):,} question(s) in {self.path} {outcome}:"]
        lines += [f"line {line} {problem}" for line, problem in sorted(problems)[:_MOST_NAMED]]
        if len(problems) > _MOST_NAMED:
            lines.append(f"and {len(problems) - _MOST_NAMED:,} more")
        return "\n  ".join(lines)


def _columns(names: Iterable[str]) -> list[Column]:
    return [Column("", [name], needed=False) for name in names]


def require(rules: Mapping[str, object]) -> None:
    """Raises `Damaged` with the first of the rules that does not hold."""
    if broken := next((rule for rule, holds in rules.items() if not holds), None):
        raise Damaged(f"needs {broken}")


def whole_number(values: Row, name: str, below: int) -> int:
    number = as_number(values[name])
    if number is None or not (0 <= number < below and number == int(number)):
        raise Damaged(f"needs `{name}`, a whole number from 0 to {below - 1:,}")
    return int(number)
