"""Cuts a long document into pieces, which give the whole's tokens when tokenised one by one."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

SIZE = 2**14
_CONTEXT = 64
# The last end of a word that a space follows, or else the last one that anything follows.
_CUTS = re.compile(r"(?s).*[^\W_](?= \w)"), re.compile(r"(?s).*[^\W_](?=[^\w'])")


@dataclass(frozen=True)
class Piece:
    text: str
    context: str
    """Holds the text just before the piece, and is empty for a document's first piece.

    Many tokenizers treat the start of a text specially, so a piece is tokenised after its context,
    whose tokens are then dropped.
    """
    last: bool


def pieces_of(blocks: Iterable[str]) -> Iterator[Piece]:
    """Yields the pieces of a text, which do not depend on how it is divided into `blocks`.

    A text that is empty, or short and blank, has none.
    """
    rest = context = ""
    for block in blocks:
        rest, start = rest + block, 0
        while len(rest) - start > SIZE:
            matches = (cut.match(rest, start + SIZE // 2, start + SIZE) for cut in _CUTS)
            stop = next((match.end() for match in matches if match), start + SIZE)
            yield Piece(rest[start:stop], context, last=False)
            context, start = rest[stop - _CONTEXT : stop], stop
        rest = rest[start:]
    if context or rest.strip():
        yield Piece(rest, context, last=True)
