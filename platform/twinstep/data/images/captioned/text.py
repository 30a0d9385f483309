"""What the three forms share."""

import io
from collections.abc import Sequence

import numpy as np

from twinstep.data.images.decoding import Damaged
from twinstep.data.tables import encoding_of


def caption_in(content: bytes, first_line: bool) -> str:
    try:
        text = content.decode(encoding_of(io.BytesIO(content)))
    except UnicodeError:
        raise Damaged("has a caption in no known encoding") from None
    return next(iter(text.strip().splitlines()), "") if first_line else text


def suspects(lengths: Sequence[int] | np.ndarray) -> dict[str, list[int]]:
    """The rows to try before training, by the lengths of captions: 0 where anything is missing."""
    return {"suspects": [int(np.argmin(lengths)), int(np.argmax(lengths))]}
