"""Reads files that have one text on each line."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path

from twinstep import UsageError, terminal
from twinstep.files import encoding_of

MOST_CHARACTERS = 4096


class TextFile:
    """Yields a file's lines that are not blank, and holds only one in memory.

    Opening it checks the whole file, and finds the `count` of its texts and the `longest` length.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                self._encoding = encoding_of(file)
        except FileNotFoundError:
            raise UsageError(f"{path} does not exist.") from None
        except OSError as error:
            raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
        self.count = self.longest = 0
        for text in self:
            self.count, self.longest = self.count + 1, max(self.longest, len(text))
        if not self.count:
            raise UsageError(f"{path} is empty.")
        if not self._encoding.startswith("utf"):
            terminal.warn(
                f"{path} is read as {self._encoding}. If that is wrong, save it as UTF-8."
            )

    def __iter__(self) -> Iterator[str]:
        try:
            with self.path.open(encoding=self._encoding) as file:
                lines = iter(functools.partial(file.readline, MOST_CHARACTERS + 1), "")
                yield from filter(None, map(self._checked, itertools.count(1), lines))
        except UnicodeError:
            raise UsageError(f"{self.path} is not text. Save it as UTF-8.") from None

    def _checked(self, number: int, line: str) -> str:
        if "\0" in line:
            raise UsageError(f"{self.path}, line {number}, is not text. Save it as UTF-8.")
        if len(line.removesuffix("\n")) > MOST_CHARACTERS:
            raise UsageError(
                f"{self.path}, line {number}, has over {MOST_CHARACTERS:,} characters. Put one "
                "text on each line."
            )
        return line.replace("\N{NO-BREAK SPACE}", " ").removeprefix("\ufeff").strip()
