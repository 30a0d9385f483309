"""Stores each caption as a zero-padded row of UTF-8 bytes, since batches hold only numbers."""

from collections.abc import Sequence

import numpy as np


def encode_captions(captions: Sequence[str], length: int) -> np.ndarray:
    """Returns the captions as zero-padded UTF-8, in a uint8 array of shape (n, `length`).

    No caption may be longer than `length` bytes.
    """
    content = b"".join(caption.encode().ljust(length, b"\0") for caption in captions)
    return np.frombuffer(bytearray(content), np.uint8).reshape(len(captions), length)


def decode_captions(column: np.ndarray) -> list[str]:
    """Returns the captions in a batch's column that `encode_captions` made."""
    return [row.tobytes().rstrip(b"\0").decode() for row in np.asarray(column, np.uint8)]
