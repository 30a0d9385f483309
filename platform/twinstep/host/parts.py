"""Says which part of the preparation this process does, as one task of several."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Self, TypeVar

from twinstep import terminal
from twinstep.errors import UsageError

T = TypeVar("T")


@dataclass
class Part:
    number: int
    """Counts from 0 or from 1, as arrays do: part N of N is part 0."""
    count: int
    split_something: bool = False
    """Says that the task has come upon work that can be split."""

    def __str__(self) -> str:
        return f"{self.number}/{self.count}"

    @property
    def index(self) -> int:
        return self.number % self.count

    def of(self, items: Sequence[T]) -> Sequence[T]:
        # Neighbours tend to be alike in size, so they are dealt out in turn.
        return items[self.index :: self.count]

    @classmethod
    def parse(cls, text: str) -> Self:
        found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
        if not found or not 0 < int(found[2]) >= int(found[1]):
            raise UsageError(
                f"--part {text} should be I/N, as in 3/8, with I from 0 to N − 1 or from 1 to N."
            )
        return cls(int(found[1]), int(found[2]))

    @classmethod
    def of_slurm_array(cls) -> Self | None:
        try:
            task, low, high, count = (
                int(os.environ[f"SLURM_ARRAY_TASK_{name}"])
                for name in ("ID", "MIN", "MAX", "COUNT")
            )
        except KeyError:
            return None
        step = int(os.environ.get("SLURM_ARRAY_TASK_STEP", 1)) or 1
        if (places := (high - low) // step + 1) != count:
            terminal.warn(
                f"The array's {count} tasks, from {low} to {high}, are not evenly spaced, so they "
                f"prepare only {count} parts of {places}. Number them without gaps, or add --part."
            )
        return cls((task - low) // step, places)


class PartDone(BaseException):
    """Ends a task that has done its share, while other tasks' shares are still missing.

    It is no `Exception`, so that it passes through a reader's own handlers.
    """


_current: ContextVar[Part | None] = ContextVar("part", default=None)


def current_part() -> Part | None:
    return _current.get()


@contextlib.contextmanager
def as_part(part: Part | None) -> Iterator[None]:
    token = _current.set(part)
    try:
        yield
    finally:
        _current.reset(token)
