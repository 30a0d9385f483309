"""Decodes and checks captions for sibling files, tables and tar shards."""

import codecs
import functools
import io
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from twinstep import terminal
from twinstep.data.images.decoding import Damaged
from twinstep.data.tables import encoding_of

Excerpt = tuple[str, str]
"""Holds the name of a caption that is not UTF-8, and its first bytes as Latin-1, for JSON."""
MOST_EXCERPTS, EXCERPT_BYTES = 256, 1024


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


def excerpts(captions: Iterable[tuple[str, bytes]]) -> list[Excerpt]:
    """Keeps the first few of these named captions whose encoding has to be guessed."""
    found = ((name, text.decode("latin-1")) for name, text in captions if _needs_a_guess(text))
    return list(itertools.islice(found, MOST_EXCERPTS))


def shared_encoding(sample: Sequence[Excerpt]) -> str | None:
    """Detects and reports one encoding for all these captions, as each is too short to tell."""
    if not sample:
        return None
    encoding = encoding_of(io.BytesIO("\n".join(text for _, text in sample).encode("latin-1")))
    terminal.warn(
        f"Some captions, such as {terminal.printable(sample[0][0])}, are not UTF-8, and are read "
        f"as {encoding}. If that is wrong, save them as UTF-8, or add dataset.encoding=…"
    )
    return encoding


def encoding_for(content: bytes, given: str | None, shared: str | None) -> str | None:
    """Returns the encoding to pass to `caption_in`. The `shared` guess does not touch UTF-8."""
    return given or (shared if shared and _needs_a_guess(content) else None)


def _needs_a_guess(content: bytes) -> bool:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in content:
        return False
    try:
        # An excerpt may end in the middle of a character.
        codecs.getincrementaldecoder("utf-8")().decode(content, len(content) != EXCERPT_BYTES)
    except UnicodeError:
        return True
    return False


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
