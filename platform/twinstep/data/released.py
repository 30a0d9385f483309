"""Tells the readers when they open data for a run of format 1, which keeps its own split."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_IN_FORMAT_1 = ContextVar("in_format_1", default=False)


def in_format_1() -> bool:
    """Says whether the data must be split and scaled as it was for a run of format 1."""
    return _IN_FORMAT_1.get()


@contextlib.contextmanager
def format_1_rules(apply: bool = True) -> Iterator[None]:
    token = _IN_FORMAT_1.set(apply)
    try:
        yield
    finally:
        _IN_FORMAT_1.reset(token)
