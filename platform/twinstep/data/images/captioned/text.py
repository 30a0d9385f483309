"""Decodes and checks captions for sibling files, tables and tar shards."""

import functools
import io
from collections.abc import Sequence

import numpy as np

from twinstep import terminal
from twinstep.data.images.decoding import Damaged
from twinstep.data.tables import encoding_of


def caption_in(content: bytes, first_line: bool, encoding: str | None = None) -> str:
    """Returns the text in a caption file's bytes or, with `first_line`, only its first line.

    Unless `encoding` is given, it is detected as in `encoding_of`, and each guess is reported once.
    Bytes that cannot be decoded raise `Damaged`.
    """
    if not encoding:
        encoding = encoding_of(io.BytesIO(content))
        if not encoding.startswith("utf"):
            _report(encoding)
    try:
        text = content.decode(encoding).removeprefix("\ufeff")
    except UnicodeError:
        raise Damaged("has a caption in no known encoding") from None
    return next(iter(text.strip().splitlines()), "") if first_line else text


@functools.cache
def _report(encoding: str) -> None:
    terminal.warn(
        f"Some captions are not UTF-8, and are read as {encoding}. If that is wrong, save them as "
        "UTF-8, or add dataset.encoding=…"
    )


def suspects(lengths: Sequence[int] | np.ndarray) -> dict[str, list[int]]:
    """Picks the rows to try before training: those with the shortest and the longest caption.

    `lengths` is 0 for a row whose picture or caption is missing.
    """
    return {"suspects": [int(np.argmin(lengths)), int(np.argmax(lengths))]}
