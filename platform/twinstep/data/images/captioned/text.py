"""Decodes and checks captions for sibling files, tables and tar shards."""

import io
from collections.abc import Sequence

import numpy as np

from twinstep.data.images.decoding import Damaged
from twinstep.data.tables import encoding_of


def caption_in(content: bytes, first_line: bool) -> str:
    """Returns the text in a caption file's bytes or, with `first_line`, only its first line.

    The encoding is detected as in `encoding_of`. Bytes that cannot be decoded raise `Damaged`.
    """
    try:
        text = content.decode(encoding_of(io.BytesIO(content)))
    except UnicodeError:
        raise Damaged("has a caption in no known encoding") from None
    return next(iter(text.strip().splitlines()), "") if first_line else text


def suspects(lengths: Sequence[int] | np.ndarray) -> dict[str, list[int]]:
    """Picks the rows to try before training: those with the shortest and the longest caption.

    `lengths` is 0 for a row whose picture or caption is missing.
    """
    return {"suspects": [int(np.argmin(lengths)), int(np.argmax(lengths))]}
